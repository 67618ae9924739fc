// The top of the page: the folders that lead here, and the path of what is on the screen.

import { el, put } from "./dom.js";
import { bindKeys } from "./keys.js";
import { current, go, join, link } from "./route.js";

const [crumbs, label, input, copyButton] = ["crumbs", "source", "path", "copy"].map((id) =>
  document.getElementById(id),
);
let source = "";
let shown = "";

export function showPlace(path, newSource = source) {
  source = newSource.replace(/\/$/, "");
  const names = path ? path.split("/") : [];
  const root = source.split("/").pop() || "/";
  put(label, el("bdi", {}, `${source}/`));
  label.title = source;
  put(
    crumbs,
    el("a", { href: link("") }, root),
    names.map((name, at) => el("a", { href: link(join(...names.slice(0, at + 1))) }, name)),
  );
  document.title = `${names.at(-1) ?? root} · arrayfs`;
  showPath(path);
}

export function showPath(path) {
  if (document.activeElement !== input) input.value = path;
  shown = path;
}

export async function copy(text, button) {
  button.dataset.label ??= button.textContent;
  button.textContent = await navigator.clipboard.writeText(text).then(
    () => "Copied",
    () => "Not allowed",
  );
  setTimeout(() => (button.textContent = button.dataset.label), 1200);
}

export const copyPath = (button) => copy(`${source}/${shown}`, button);

copyButton.addEventListener("click", () => copyPath(copyButton));
input.addEventListener("blur", () => (input.value = shown));
input.addEventListener("keydown", (event) => {
  const typed = input.value.trim();
  if (event.key === "Enter" || event.key === "Escape") document.getElementById("screen").focus();
  if (event.key === "Enter")
    go(link(join(typed.startsWith(`${source}/`) ? typed.slice(source.length) : typed)));
});
bindKeys({
  "/": () => {
    input.focus();
    input.setSelectionRange(input.value.length, input.value.length);
  },
  c: () => copyPath(copyButton),
  u: () => go(link(join(current().path, ".."))),
});
