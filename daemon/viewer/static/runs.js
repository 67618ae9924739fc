// COCO's run-length masks: the lengths of clear and set stretches in turn, down each column.

const isCount = (number) => Number.isSafeInteger(number) && number >= 0;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

/** Null unless `counts` cover exactly the height and width in `size`. */
export function runsOf({ size, counts }) {
  if (!Array.isArray(size) || size.length !== 2 || !size.every((n) => isCount(n) && n > 0))
    return null;
  const covering = (runs) =>
    Array.isArray(runs) && runs.every(isCount) && sum(runs) === size[0] * size[1] ? runs : null;
  if (typeof counts !== "string") return covering(counts);
  try {
    // pycocotools gives bytes, which come here in base64.
    return covering(unpacked(counts)) ?? covering(unpacked(atob(counts)));
  } catch {
    return null;
  }
}

/** Five bits to a character, lowest first. From the fourth, a run is relative to the last but one. */
function unpacked(text) {
  const runs = [];
  let [number, weight] = [0, 1];
  for (const character of text) {
    const code = character.charCodeAt(0) - 48;
    if (code < 0 || code > 63) return null;
    number += (code & 31) * weight;
    weight *= 32;
    if (code & 32) continue;
    if (code & 16) number -= weight;
    runs.push(number + (runs.length > 2 ? runs.at(-2) : 0));
    [number, weight] = [0, 1];
  }
  return runs;
}

/** An SVG path. A run is at most three rectangles, however large the mask claims to be. */
export function pathOf(runs, height) {
  const rectangles = [];
  let at = 0;
  for (const [turn, run] of runs.entries()) {
    const end = at + run;
    while (turn % 2 && at < end) {
      const [x, y] = [Math.floor(at / height), at % height];
      const down = Math.min(end - at, height - y);
      const across = down === height ? Math.floor((end - at) / height) : 1;
      rectangles.push(`M${x} ${y}h${across}v${down}h${-across}z`);
      at += across * down;
    }
    at = end;
  }
  return rectangles.join("");
}
