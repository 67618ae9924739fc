// A sound: the browser's player under a waveform, which a click seeks in.

import { request } from "./api.js";
import { el, put, svg } from "./dom.js";

// The browser decodes a sound whole, so a long one is only played.
const MOST_SECONDS = 600;
const MOST_BYTES = 64 << 20;
const SAMPLE_RATE = 16000;

export function audioPlayer(cell, { large, signal }) {
  const bars = large ? 400 : 100;
  const player = el("audio", { controls: true, preload: "metadata" });
  const cursor = svg("line", { y1: -1, y2: 1 });
  const wave = svg("svg", {
    class: "wave",
    viewBox: `0 -1 ${bars} 2`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  });
  const without = (why) => wave.replaceWith(el("span.faint", {}, `no waveform: ${why}`));

  async function draw() {
    if (cell.size > MOST_BYTES || player.duration > MOST_SECONDS) return without("it is too long");
    const stored = await (await request("files", cell.path, {}, signal)).arrayBuffer();
    const sound = await new OfflineAudioContext(1, 1, SAMPLE_RATE).decodeAudioData(stored);
    const peaks = new Float32Array(bars);
    for (let channel = 0; channel < sound.numberOfChannels; channel++) {
      sound.getChannelData(channel).forEach((sample, at) => {
        const bar = Math.floor((at * bars) / sound.length);
        peaks[bar] = Math.max(peaks[bar], Math.abs(sample));
      });
    }
    const loudest = Math.max(...peaks) || 1;
    const heights = [...peaks].map((peak) => Math.max(0.01, (0.95 * peak) / loudest));
    put(
      wave,
      svg("path", { d: heights.map((height, at) => `M${at + 0.5} ${-height}V${height}`).join("") }),
      cursor,
    );
  }

  player.addEventListener("loadedmetadata", () => draw().catch((error) => without(error.message)), {
    once: true,
  });
  player.addEventListener("timeupdate", () => {
    cursor.setAttribute(
      "transform",
      `translate(${(player.currentTime / player.duration) * bars || 0})`,
    );
  });
  wave.addEventListener("click", (event) => {
    const { left, width } = wave.getBoundingClientRect();
    if (Number.isFinite(player.duration))
      player.currentTime = ((event.clientX - left) / width) * player.duration;
  });
  return el("div.audio", {}, wave, player);
}
