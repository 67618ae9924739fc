// Requests. Their URLs are relative, so the token in the page's own path goes with them.

import { encodePath, queryOf } from "./route.js";

export const urlOf = (route, path, params = {}) => `${route}/${encodePath(path)}${queryOf(params)}`;

/** A failed request throws an error with the server's message. */
export async function request(route, path, params, signal) {
  const reply = await fetch(urlOf(route, path, params), { signal }).catch((error) => {
    throw error.name === "AbortError"
      ? error
      : new Error("no answer; is arrayfs view still running?");
  });
  if (!reply.ok) throw new Error(await reply.text());
  return reply;
}

export const ask = async (...what) => (await request(...what)).json();
