// From the URL to a screen.
//
// A screen is an async function of {path, params, about, signal} that gives {view, update}.
// `update`, if it has one, takes new parameters for the same path, and says whether it could.

import { ask } from "./api.js";
import { arrayScreen } from "./array.js";
import { checkpointScreen } from "./checkpoint.js";
import { problem, put } from "./dom.js";
import { fileScreen } from "./file.js";
import { folderScreen } from "./folder.js";
import { bindKeys } from "./keys.js";
import { showPlace } from "./pathbar.js";
import { recordsScreen } from "./records.js";
import { current, link } from "./route.js";

const SCREENS = {
  array: arrayScreen,
  checkpoint: checkpointScreen,
  file: fileScreen,
  records: recordsScreen,
};
const main = document.getElementById("screen");
const help = document.getElementById("help");
let shown = {};

async function render() {
  const { path, params } = current();
  if (shown.path === path && shown.update?.(params)) return;
  shown.controller?.abort();
  const mine = (shown = { path, controller: new AbortController() });
  const { signal } = mine.controller;
  main.setAttribute("aria-busy", "true");
  showPlace(path);
  let view;
  try {
    const about = await ask("about", path, {}, signal);
    if ("enter" in params) {
      history.replaceState(null, "", link(about.enters ? about.inside : path));
      if (about.enters) return render();
    }
    showPlace(path, about.source);
    ({ view, update: mine.update } = await (SCREENS[about.screen] ?? folderScreen)({
      path,
      params,
      about,
      signal,
    }));
  } catch (error) {
    view = problem(error.message);
  }
  if (signal.aborted) return;
  const focused = main.contains(document.activeElement) && document.activeElement.id;
  put(main, view);
  main.scrollTo(0, 0);
  main.setAttribute("aria-busy", "false");
  if (document.activeElement.id !== "path")
    (document.getElementById(focused) ?? main).focus({ preventScroll: true });
  mine.update?.(params);
}

document.getElementById("help-button").addEventListener("click", () => help.showModal());
help.addEventListener("click", () => help.close());
bindKeys({ "?": () => help.showModal() });
addEventListener("hashchange", render);
render();
