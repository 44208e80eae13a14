// The service's token: the form that asks for it, and where it is kept.

import { find, withStorage } from "./dom.js";

const KEY = "apex-replay token";
const WORDS = {
  none: ["idle", "This page needs the token", "It is in the service's token file."],
  wrong: ["failing", "That token is wrong", "Copy it again from the service's token file."],
  changed: ["warning", "The token has changed", "Enter the new one from the service's token file."],
};

let token = withStorage((storage) => storage.getItem(KEY));
// What a refusal of the next request would mean.
let refusalMeans = token ? "changed" : "none";
let untriedPassword = new URL(document.URL).password;

// Takes the password in the page's address as the token, once, and says whether there was one. It
// is for after a refusal, since the password may be meant for a proxy.
export function takeFromAddress() {
  if (!untriedPassword) return false;
  // Unlike decodeURIComponent, this accepts a stray percent sign.
  const query = new URLSearchParams(`p=${untriedPassword.replace(/[+&]/g, encodeURIComponent)}`);
  [token, refusalMeans, untriedPassword] = [query.get("p"), "wrong", ""];
  return true;
}

export function headers() {
  // With this header the service refuses in a way that does not open the browser's password box.
  const always = { "X-Requested-With": "fetch" };
  // No token has other characters, and fetch would throw on some.
  return /^[ -~]+$/.test(token ?? "") ? { ...always, Authorization: `Bearer ${token}` } : always;
}

export function noteAccepted() {
  refusalMeans = token ? "changed" : "none";
  if (token) withStorage((storage) => storage.setItem(KEY, token));
  find("#token").value = "";
}

// Forgets the token, and returns what to tell the user.
export function noteRefused() {
  const field = find("#token");
  field.setAttribute("aria-invalid", refusalMeans === "wrong");
  field.focus();
  if (token) field.select();
  token = null;
  withStorage((storage) => storage.removeItem(KEY));
  const [level, title, detail] = WORDS[refusalMeans];
  return { level, title, detail };
}

export function onEntered(then) {
  find("#sign-in").addEventListener("submit", (event) => {
    event.preventDefault();
    [token, refusalMeans] = [find("#token").value.trim(), "wrong"];
    then();
  });
}
