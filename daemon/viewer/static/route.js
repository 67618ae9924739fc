// The state of a screen is in the URL's fragment: #/PATH?name=value.

// A name's bytes that are not UTF-8 are lone surrogates, as in Python.
const STRAY_BYTE = /([\udc80-\udcff])/u;
const ONE_CHARACTER =
  /%[0-7][\da-f]|%[cd][\da-f]%[89ab][\da-f]|%e[\da-f](%[89ab][\da-f]){2}|%f[0-4](%[89ab][\da-f]){3}|%[\da-f]{2}/gi;

export function encodePath(path) {
  const plain = (text) =>
    encodeURIComponent(text).replace(/%(2F|40|3D|2C|3A)/g, decodeURIComponent);
  const stray = (text) => `%${(text.charCodeAt(0) - 0xdc00).toString(16)}`;
  return path
    .split(STRAY_BYTE)
    .map((part, at) => (at % 2 ? stray(part) : plain(part)))
    .join("");
}

function decodePath(text) {
  return text.replace(ONE_CHARACTER, (escaped) => {
    try {
      return decodeURIComponent(escaped);
    } catch {
      return escaped.replace(/%(..)/g, (_, byte) =>
        String.fromCharCode(0xdc00 + parseInt(byte, 16)),
      );
    }
  });
}

/** A browser would resolve `..` in a request's URL, so it is resolved here first. */
export function join(...parts) {
  const names = [];
  for (const name of parts.join("/").split("/")) {
    if (name === "..") names.pop();
    else if (name && name !== ".") names.push(name);
  }
  return names.join("/");
}

export function queryOf(params) {
  const given = Object.entries(params).filter(([, value]) => value != null);
  const text = `${new URLSearchParams(given)}`.replaceAll("%2C", ",").replace(/=(&|$)/g, "$1");
  return text && `?${text}`;
}

export const link = (path, params = {}) => `#/${encodePath(path)}${queryOf(params)}`;

export function current() {
  const [, path, query] = /^#?([^?]*)\??(.*)$/s.exec(location.hash || "#/?enter");
  return { path: join(decodePath(path)), params: Object.fromEntries(new URLSearchParams(query)) };
}

/** The link to this screen with some of its parameters changed; null removes one. */
export function varied(changes) {
  const { path, params } = current();
  return link(path, { ...params, ...changes });
}

export function go(href) {
  location.hash = href;
}

/** Notes what the screen has changed by itself, with no step in the history. */
export function remember(changes) {
  history.replaceState(null, "", varied(changes));
}

export function whole(text, otherwise, least = 0, most = Number.MAX_SAFE_INTEGER) {
  const number = /^\d+$/.test(text ?? "") ? Number(text) : otherwise;
  return Math.max(least, Math.min(most, number));
}
