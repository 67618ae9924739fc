// Picking a version of a versioned dataset, and another to compare it with.

import { choice, el } from "./dom.js";
import { timeText } from "./format.js";
import { current, go, join, link } from "./route.js";

export const versionPath = ({ versions }, name) => join(versions.before, `version=${name}`);

export function versionBar({ about, params }) {
  const { versions, info } = about;
  if (!versions) return null;
  const options = versions.all.map(({ name, tags }, at) => [
    name,
    [name, ...(at ? [] : ["latest"]), ...tags].join(" · "),
  ]);
  const show = (name, from) => {
    const kept = {
      ...current().params,
      start: null,
      open: null,
      from: from && from !== name ? from : null,
    };
    go(link(join(versionPath(about, name), kept.from ? "" : versions.after), kept));
  };
  const from = versions.all.find(({ name, tags }) => [name, ...tags].includes(params.from))?.name;
  const others = [["", "nothing"], ...options.filter(([name]) => name !== info.version)];
  return el(
    "div.versions",
    {},
    el(
      "label",
      {},
      "Version",
      choice("version", options, info.version, (name) => show(name, params.from)),
    ),
    options.length > 1 &&
      el(
        "label",
        {},
        "Compare with",
        choice("from", others, from, (name) => show(info.version, name)),
      ),
    el("span.message", {}, info.message),
    el("span.faint", { title: info.id }, `${timeText(info.created)} · ${info.id.slice(0, 12)}`),
  );
}
