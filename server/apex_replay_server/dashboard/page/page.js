// Asks for the state once a second, and shows it. The table and the span are in the address.

import * as cards from "./cards.js";
import { find, html, show } from "./dom.js";
import * as restarts from "./restarts.js";
import * as token from "./token.js";
import * as units from "./units.js";

const INTERVAL_MS = 1000;
// A hidden tab still asks now and then, so that it knows what a restart in the night has lost.
const HIDDEN_INTERVAL_MS = 30_000;
const TIMEOUT_MS = 8000;
const SPANS = [...document.querySelectorAll("#spans a")];
const FILLED_IN = ["#tables", "#fill", "#reasons", "#first-steps", ".cards", "#footer"];
const BLANKS = FILLED_IN.map((selector) => [selector, find(selector).cloneNode(true)]);

let latest = null;
let timer = null;
let asked = 0;

function choice() {
  const chosen = new URLSearchParams(location.hash.slice(1));
  if (!SPANS.some((link) => link.dataset.span === chosen.get("span_s"))) chosen.delete("span_s");
  return chosen;
}

function linkTo(name, value) {
  const next = choice();
  next.set(name, value);
  return `#${next}`;
}

function render() {
  if (!latest) return;
  const tab = ({ name, level }) => {
    const marks = { "data-level": level, "aria-current": name === latest.table, title: level };
    return html("a", { href: linkTo("table", name), ...marks }, name);
  };
  show("#tables", ...latest.tables.map(tab));
  for (const link of SPANS) {
    link.href = linkTo("span_s", link.dataset.span);
    link.setAttribute("aria-current", Number(link.dataset.span) === latest.span_s);
  }
  const time = cards.timeline(latest, latest.span_s);
  for (const part of cards.ALL) part(latest, time);
  show("#footer", `apex-replay ${latest.version} · as of ${units.clock(latest.time_s)}`);
}

// Takes everything that the service said out of the document.
function forget() {
  latest = null;
  for (const [selector, blank] of BLANKS) show(selector, ...blank.cloneNode(true).childNodes);
}

function showState(state) {
  restarts.addTo(state);
  latest = { top_items: latest?.top_items, ...state }; // they are sent only when they are new
  document.body.dataset.state = "live";
  // When no shard answers, the table's figures are unknown, and not 0.
  document.body.classList.toggle("all-down", !state.report.shards_up);
  cards.verdict(state.findings);
  render();
}

function showSignIn() {
  forget();
  show("#other-tables");
  document.body.dataset.state = "locked";
  cards.verdict([token.noteRefused()]);
}

function showMissing(tables) {
  forget();
  document.body.dataset.state = "missing";
  const detail = `The service has no table named “${choice().get("table")}”. It has these:`;
  cards.verdict([{ level: "warning", title: "No such table", detail }]);
  const link = (name) => html("li", {}, html("a", { href: linkTo("table", name) }, name));
  show("#other-tables", ...tables.map(link));
}

function showFailure(refusal) {
  document.body.dataset.state = latest ? "lost" : "starting";
  if (latest) show("#stale", `Not live: these figures are from ${units.clock(latest.time_s)}`);
  const title = refusal ? "The service refuses this page" : "The service does not answer";
  cards.verdict([{ level: "failing", title, detail: refusal ?? "Still trying." }]);
}

async function ask() {
  // Not relative to the document, whose address may hold a password, which fetch refuses.
  const url = new URL(`page/state?${choice()}`, location.origin + location.pathname);
  url.searchParams.set("top_items_id", latest?.top_items_id ?? "");
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(url, { signal, headers: token.headers() });
  const { status, headers } = response;
  const isJson = status === 200 || headers.get("Content-Type")?.startsWith("application/json");
  return isJson ? { status, json: await response.json() } : { status, text: await response.text() };
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++asked;
  const { status, json, text } = await ask().catch(() => ({}));
  if (turn !== asked) return;
  if (status === 401) return token.takeFromAddress() ? refresh() : showSignIn();
  timer = setTimeout(refresh, document.hidden ? HIDDEN_INTERVAL_MS : INTERVAL_MS);
  if (json === undefined) return showFailure(text);
  token.noteAccepted();
  if (status === 404) showMissing(json.tables);
  else if (json) showState(json); // null until the service has asked its peers
}

addEventListener("hashchange", refresh);
addEventListener("resize", render);
document.addEventListener("visibilitychange", refresh);
token.onEntered(refresh);
refresh();
