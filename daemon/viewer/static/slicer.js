// The slice viewer. Only the part on the screen is read, so the size of the array does not matter.

import { ask } from "./api.js";
import {
  SIDE,
  axesFrom,
  cutFrom,
  extent,
  onLevel,
  paramsOf,
  pathOf,
  planeAxes,
  rangeOf,
  settled,
  widestSpan,
} from "./cut.js";
import { put, tellIn } from "./dom.js";
import { bindKeys } from "./keys.js";
import { fetchValues, fittingWindow, paintLine, paintPlane } from "./paint.js";
import { arrayPanel, axisName } from "./panel.js";
import { showPath } from "./pathbar.js";
import { join, remember, whole } from "./route.js";
import { arrayStage } from "./stage.js";

const OUTLIERS = 0.002;
const PATIENCE = 400; // How long a read that is no longer wanted may go on, in milliseconds.
const THINNEST = 16;

export class SliceViewer {
  constructor(path, info, signal) {
    // Where the path has picked a level, that level is the array.
    this.levels = /(^|\/)scale=[^/]*$/.test(path) || info.scales.length < 2 ? [] : info.scales;
    Object.assign(this, { path, info, signal, infos: new Map() });
    const acts = [
      "pan",
      "zoom",
      "describe",
      "moveTo",
      "setAxis",
      "setLevel",
      "setWindow",
      "setLabels",
      "fit",
    ];
    const act = Object.fromEntries(acts.map((name) => [name, (...given) => this[name](...given)]));
    Object.assign(this, arrayStage(act, signal));
    this.panel = arrayPanel(info, this.levels, act);
    bindKeys({ n: () => this.turn(1), p: () => this.turn(-1), a: act.fit }, signal);
  }

  async open(params) {
    let level = null;
    if (this.levels.length) {
      level = whole(params.scale, 0, 0, this.levels.length - 1);
      const axes = axesFrom(params, this.info);
      while (
        params.scale == null &&
        level + 1 < this.levels.length &&
        extent(axes, await this.infoOf(level)) > SIDE
      )
        level++;
      this.info = await this.infoOf(level);
    }
    const window = (params.window ?? "").split(",").map(parseFloat);
    this.window = isWindow(window) ? window : null;
    this.asLabels = "labels" in params;
    this.show(cutFrom(params, this.info, level));
  }

  async infoOf(level) {
    if (!this.infos.has(level))
      this.infos.set(
        level,
        (await ask("about", join(this.path, `scale=${level}`), {}, this.signal)).info,
      );
    return this.infos.get(level);
  }

  show(cut, info = this.info) {
    Object.assign(this, { cut: settled(cut, info), info });
    this.tell();
    if (!this.reading) return void this.read();
    const { reading } = this;
    setTimeout(() => reading.path === this.viewPath() || reading.controller.abort(), PATIENCE);
  }

  viewPath() {
    return pathOf(this.path, this.cut, this.info);
  }

  /** Reads one cut at a time, always the newest, so that the picture follows a dragged slider. */
  async read() {
    this.stage.setAttribute("aria-busy", "true");
    for (let done; done !== this.viewPath() && !this.signal.aborted;) {
      const { cut, info } = this;
      const { path, controller } = (this.reading = {
        path: this.viewPath(),
        controller: new AbortController(),
      });
      const ranges = [cut.across, cut.down].map((axis) => rangeOf(cut, info, axis));
      try {
        const values = await fetchValues(path, AbortSignal.any([this.signal, controller.signal]));
        this.plane = {
          values,
          ranges,
          cut,
          width: ranges[0].count,
          height: ranges[1].count,
          channels: info.shape[cut.colour] ?? 1,
        };
        put(this.notice);
      } catch (error) {
        if (error.name === "AbortError") continue;
        this.plane = null;
        tellIn(this.notice)(error);
      }
      done = path;
      this.paint();
    }
    this.reading = null;
    this.stage.setAttribute("aria-busy", "false");
  }

  paint() {
    const { canvas, plane } = this;
    canvas.style.translate = "";
    canvas.hidden = !plane;
    if (!plane) return;
    const isLine = plane.cut.down < 0;
    if (!this.window) {
      const isPhoto = plane.channels > 1 && this.info.dtype === "uint8";
      this.window = isPhoto ? [0, 255] : fittingWindow(plane, isLine ? 0 : OUTLIERS);
      // A blank first slice says nothing of the others.
      this.isGuess = plane.values.every((value) => value === plane.values[0]);
      this.bounds = null;
    }
    const ends = [...this.window, ...(this.bounds ?? fittingWindow(plane, 0))];
    this.bounds = [Math.min(...ends), Math.max(...ends)];
    const aspect = plane.width / plane.height;
    const isThinned = plane.ranges[0].step !== plane.ranges[1].step;
    canvas.classList.toggle(
      "stretched",
      isLine || isThinned || aspect > THINNEST || aspect < 1 / THINNEST,
    );
    canvas.classList.toggle("line", isLine);
    (isLine ? paintLine : paintPlane)(canvas, plane, this.window, this.asLabels);
    this.tell();
    if (this.isGuess) this.window = null;
  }

  /** Brings the controls, the path and the URL up to date. */
  tell() {
    if (this.signal.aborted) return;
    const { cut, info, window, asLabels } = this;
    this.panel.refresh({ cut, info, window, bounds: this.bounds ?? window, asLabels });
    const isPicture = window && cut.down >= 0 && !asLabels;
    showPath(join(this.viewPath(), isPicture ? `window=${window}/data.png` : "data.npy"));
    clearTimeout(this.noting); // Browsers limit how often the URL may change.
    const state = {
      ...paramsOf(cut),
      window: this.isGuess ? null : window?.join(),
      labels: asLabels ? "" : null,
    };
    // The address changes before the event that ends this screen.
    const address = location.hash;
    const isLeft = () => this.signal.aborted || location.hash !== address;
    this.noting = setTimeout(() => isLeft() || remember(state), 100);
  }

  describe(place) {
    if (!this.plane) return null;
    const { values, ranges, cut, width, channels } = this.plane;
    const [column, row] = ranges.map((range, at) => Math.floor(place[at] * range.count));
    const where = planeAxes(cut).map(
      (axis, at) =>
        `${axisName(this.info, axis)}: ${ranges[at].start + [column, row][at] * ranges[at].step}`,
    );
    const first = (row * width + column) * channels;
    const text = (value) => (values instanceof Float32Array ? +value.toPrecision(7) : value);
    return [
      ...where,
      `value: ${[...values.subarray(first, first + channels)].map(text).join(", ")}`,
    ].join("   ");
  }

  moveTo(axis, index) {
    this.show({ ...this.cut, at: this.cut.at.with(axis, index) });
  }

  /** Steps along the last axis that is not on the screen. */
  turn(by) {
    const { cut, info } = this;
    const axis = info.shape.findLastIndex(
      (size, each) => size > 1 && ![cut.across, cut.down, cut.colour].includes(each),
    );
    if (axis >= 0) this.moveTo(axis, cut.at[axis] + by);
  }

  /** The cut whose middle is at that place of the present picture. */
  centred(place) {
    const at = [...this.cut.at];
    planeAxes(this.cut).forEach((axis, which) => {
      const { start, stop } = rangeOf(this.cut, this.info, axis);
      at[axis] = Math.floor(start + place[which] * (stop - start));
    });
    return { ...this.cut, at };
  }

  pan(distance) {
    this.show(this.centred(distance.map((part) => 0.5 + part)));
  }

  /** Moves to a finer or coarser level when that suits the new field of view. */
  async zoom(way, fixed) {
    const kept = 2 ** -way;
    const cut = this.centred(fixed.map((part) => part + (0.5 - part) * kept));
    cut.span = Math.min(cut.span * kept, extent(cut, this.info));
    const level = cut.level - way;
    const isTooWide = cut.span > Math.min(SIDE, widestSpan(cut, this.info));
    if (cut.level !== null && level in this.levels && (way < 0 ? isTooWide : cut.span <= SIDE / 2))
      return this.setLevel(level, cut);
    this.show(cut);
  }

  async setLevel(level, cut = this.cut) {
    const from = this.info;
    try {
      const info = await this.infoOf(level);
      this.show(onLevel(cut, from, level, info), info);
    } catch (error) {
      tellIn(this.notice)(error);
    }
  }

  /** An axis that has another role swaps with it. */
  setAxis(role, axis) {
    const cut = { ...this.cut, [role]: axis };
    for (const other of ["across", "down", "colour"]) {
      if (other !== role && axis >= 0 && cut[other] === axis)
        cut[other] = other === "colour" ? -1 : this.cut[role];
    }
    const free = () =>
      cut.at.findLastIndex((_, each) => ![cut.across, cut.down, cut.colour].includes(each));
    if (cut.across < 0) cut.across = free();
    if (cut.down < 0 && role === "colour" && axis >= 0) cut.down = free();
    if (cut.down < 0) cut.colour = -1;
    const showsAll = this.cut.span === extent(this.cut, this.info);
    this.show({
      ...cut,
      span: showsAll ? Math.max(cut.span, Math.min(SIDE, extent(cut, this.info))) : cut.span,
    });
  }

  setWindow(window) {
    if (!isWindow(window)) return this.tell();
    Object.assign(this, { window, isGuess: false });
    this.paint();
  }

  setLabels(asLabels) {
    this.asLabels = asLabels;
    this.paint();
  }

  fit() {
    this.window = null;
    this.paint();
  }
}

const isWindow = (ends) => ends.length === 2 && ends.every(Number.isFinite) && ends[0] !== ends[1];
