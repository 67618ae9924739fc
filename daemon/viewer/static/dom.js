// Building elements. Text only ever becomes text nodes, so stored data cannot turn into markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  put(element, children);
  return element;
}

/** `tag` may have classes, as in "p.note". */
export function el(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  return fill(element, attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Replaces the children. Nested lists are flattened, and null and false left out. */
export function put(element, ...children) {
  element.replaceChildren(
    ...children.flat(Infinity).filter((each) => each != null && each !== false),
  );
}

export function problem(sentence) {
  return el("p.problem", { role: "alert" }, sentence);
}

/** For `catch`: shows the sentence in `element`, unless the page has merely moved on. */
export function tellIn(element) {
  return (error) => error.name === "AbortError" || put(element, problem(error.message));
}

export function field(label, control) {
  return el("label.field", {}, el("span", {}, label), control);
}

/** `options` are [value, text] pairs. */
export function choice(id, options, chosen, onchange) {
  const option = ([value, text]) =>
    el("option", { value, selected: `${value}` === `${chosen}` }, text);
  return el(
    "select",
    { id, onchange: (event) => onchange(event.target.value) },
    options.map(option),
  );
}

export function toggle(id, label, checked, onchange) {
  const box = el("input", { id, type: "checkbox", checked, onchange: () => onchange(box.checked) });
  return el("label.toggle", {}, box, label);
}

/** The last `numeric` columns are aligned as numbers. */
export function table(headings, rows, numeric = 0) {
  const cell = (tag, content, at) =>
    el(at >= headings.length - numeric ? `${tag}.number` : tag, {}, content);
  return el(
    "table",
    {},
    el(
      "thead",
      {},
      el(
        "tr",
        {},
        headings.map((text, at) => cell("th", text, at)),
      ),
    ),
    el(
      "tbody",
      {},
      rows.map((row) =>
        el(
          "tr",
          {},
          row.map((content, at) => cell("td", content, at)),
        ),
      ),
    ),
  );
}

export function folded(title, content) {
  return el("details", {}, el("summary", {}, title), el("pre", {}, content));
}

/** Media are fetched only once they are about to be scrolled into view. */
export function whenNear(element, act, signal) {
  const observer = new IntersectionObserver(
    (entries) => {
      if (signal.aborted || !entries.some((entry) => entry.isIntersecting)) return;
      observer.disconnect();
      act();
    },
    { scrollMargin: "300px" },
  );
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
}
