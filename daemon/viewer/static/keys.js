// Keys that act on the whole screen, unless a control has its own use for them.

export function bindKeys(actions, signal) {
  addEventListener(
    "keydown",
    (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
      const isTyping = event.target.matches("input:not([type=range], [type=checkbox]), select");
      const isSliding =
        event.key.startsWith("Arrow") && event.target.matches("[type=range], audio, video");
      if (isTyping || isSliding || !Object.hasOwn(actions, event.key)) return;
      if (actions[event.key]() !== false) event.preventDefault();
    },
    { signal },
  );
}

/** The arrows move the focus among the links that `selector` finds, laid out in rows. */
export function bindArrows(selector, signal) {
  const move = (across, down) => () => {
    if (document.querySelector("dialog[open]")) return false;
    const links = [...document.querySelectorAll(selector)];
    const top = (each) => each.getBoundingClientRect().top;
    const columns = links.filter((each) => top(each) === top(links[0])).length;
    const at = links.indexOf(document.activeElement);
    return links[at < 0 ? 0 : at + across + down * columns]?.focus();
  };
  bindKeys(
    { ArrowLeft: move(-1, 0), ArrowRight: move(1, 0), ArrowUp: move(0, -1), ArrowDown: move(0, 1) },
    signal,
  );
}
