// Asks for the state once a second, and shows it. The table and the span are in the address.

import * as cards from "./cards.js";
import { html, show } from "./dom.js";
import * as units from "./units.js";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 8000;

let latest = null;
let timer = null;
let asked = 0;

const choice = () => new URLSearchParams(location.hash.slice(1));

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
  for (const link of document.querySelectorAll("#spans a")) {
    link.href = linkTo("span_s", link.dataset.span);
    link.setAttribute("aria-current", Number(link.dataset.span) === latest.span_s);
  }
  const time = cards.timeline(latest, latest.span_s);
  const { fill, rates, waiting, priorities, ages, waste, shards, actors, topItems } = cards;
  for (const part of [fill, rates, waiting, priorities, ages, waste, shards, actors, topItems]) {
    part(latest, time);
  }
  show("#footer", `apex-replay ${latest.version} · as of ${units.clock(latest.time_s)}`);
}

async function ask() {
  // Not relative to the document, whose address may hold a password, which fetch refuses.
  const url = new URL(`page/state?${choice()}`, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.ok ? { state: await response.json() } : { refusal: await response.text() };
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++asked;
  const { state, refusal } = await ask().catch(() => ({}));
  if (turn !== asked) return;
  if (!document.hidden) timer = setTimeout(refresh, INTERVAL_MS);
  if (state) {
    latest = state;
    document.body.dataset.state = "live";
    cards.verdict(state.findings);
    render();
  } else if (state === undefined) {
    if (latest) document.body.dataset.state = "lost";
    const since = latest ? ` The figures below are from ${units.clock(latest.time_s)}.` : "";
    const title = refusal ? "The service refuses this page" : "The service does not answer";
    cards.verdict([{ level: "failing", title, detail: (refusal ?? "Still trying.") + since }]);
  }
}

addEventListener("hashchange", refresh);
addEventListener("resize", render);
document.addEventListener("visibilitychange", refresh);
refresh();
