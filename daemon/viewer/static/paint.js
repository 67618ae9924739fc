// From the values of a plane to pixels. A plane is {values, width, height, channels}.

import { request } from "./api.js";

const TYPES = {
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  float32: Float32Array,
  float64: Float64Array,
};
const SAMPLES = 1 << 16;
const PALETTE = Array.from({ length: 251 }, (_, number) =>
  [5, 3, 1].map((phase) => {
    const sector = (phase + (number * 137.508) / 60) % 6;
    return (255 - (number % 3) * 30) * (1 - 0.7 * Math.max(0, Math.min(sector, 4 - sector, 1)));
  }),
);

export async function fetchValues(path, signal) {
  const reply = await request("plane", path, {}, signal);
  return new TYPES[reply.headers.get("X-Dtype")](await reply.arrayBuffer());
}

/** The window that fits the values, but for the `outliers` share of them at either end. */
export function fittingWindow({ values }, outliers) {
  const step = Math.ceil(values.length / SAMPLES) | 1;
  const sample = Float64Array.from({ length: Math.ceil(values.length / step) }, (_, at) =>
    Number(values[at * step]),
  )
    .filter(Number.isFinite)
    .sort();
  const skipped = Math.floor(sample.length * outliers);
  let [low, high] = [sample[skipped] ?? 0, sample.at(-1 - skipped) ?? 0];
  if (low === high && skipped) return fittingWindow({ values }, 0);
  if (low === high) [low, high] = [Math.min(0, low), Math.max(0, high) || +!low];
  const digits = Math.min(
    17,
    4 + Math.max(0, Math.ceil(Math.log10(Math.max(-low, high) / (high - low)))),
  );
  return [low, high].map((end) => (Number.isInteger(end) ? end : +end.toPrecision(digits)));
}

/** With `asLabels` each value has a colour of its own. Otherwise the levels are those of `window=`. */
export function paintPlane(canvas, { values, width, height, channels }, [low, high], asLabels) {
  Object.assign(canvas, { width, height });
  const image = new ImageData(width, height);
  const pixels = image.data.fill(255);
  for (let at = 0; at < width * height; at++) {
    if (asLabels && channels === 1) {
      const value = values[at];
      const number = Math.abs(
        typeof value === "bigint" ? Number(value % 251n) : Math.round(value) % 251,
      );
      pixels.set((value && PALETTE[number]) || [0, 0, 0], 4 * at);
      continue;
    }
    for (let band = 0; band < Math.max(3, channels); band++) {
      pixels[4 * at + band] =
        ((Number(values[at * channels + (band % channels)]) - low) / (high - low)) * 255;
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

export function paintLine(canvas, { values }, [low, high]) {
  const [width, height, margin] = [1200, 700, 30];
  const pen = Object.assign(canvas, { width, height }).getContext("2d");
  Object.assign(pen, {
    strokeStyle: "#5eb1ff",
    fillStyle: "#5eb1ff",
    lineWidth: 2,
    lineJoin: "round",
    font: "18px system-ui",
  });
  values.forEach((value, at) => {
    const x = ((at + 0.5) / values.length) * width;
    const y = height - margin - ((Number(value) - low) / (high - low)) * (height - 2 * margin);
    pen.lineTo(x, y);
    if (values.length <= 128) pen.fillRect(x - 4, y - 4, 8, 8);
  });
  pen.stroke();
  pen.fillStyle = "#9aa4b2";
  pen.fillText(high, 8, 20);
  pen.fillText(low, 8, height - 8);
}
