// Numbers, sizes and times as people read them.

export const grouped = (number) => number.toLocaleString("en-US");

export const counted = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;

export const shapeText = (shape) => shape.map(grouped).join(" × ") || "scalar";

export function sizeText(size) {
  const units = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  let unit = 0;
  for (; size >= 1024 && unit < units.length - 1; unit++) size /= 1024;
  return `${unit ? +size.toPrecision(4) : size} ${units[unit]}`;
}

export const timeText = (time) =>
  new Date(time).toLocaleString("sv", { dateStyle: "short", timeStyle: "short" });

/** A label gets the same colour on every screen. */
export function hueOf(label) {
  let number = 0;
  for (const character of `${label}`) number = (number * 31 + character.codePointAt(0)) % 65521;
  return (number * 137.508) % 360;
}
