// Each function shows one part of the service's state.

import * as charts from "./charts.js";
import { bar, find, html, show } from "./dom.js";
import { topItems } from "./items.js";
import * as units from "./units.js";

const LISTED_ACTORS = 5;
const SIDES = { actors: "Actors", learners: "Learners" };
const AGE_MARKS = [1e-3, 0.01, 0.1, 1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400];
const PRIORITY_MARKS = Array.from({ length: 121 }, (_, power) => Number(`1e${power - 60}`));

const small = (words) => html("small", {}, words);
const sum = (values) => values.reduce((a, b) => a + b, 0);

function card(selector, figure, note) {
  show(`${selector} .figure`, ...figure);
  show(`${selector} .note`, note);
}

export function verdict([first, ...others]) {
  find("#verdict").dataset.level = first.level;
  show("#title", first.title);
  show("#detail", first.detail);
  const item = ({ level, title, detail }) =>
    html("li", { "data-level": level }, html("b", {}, `${title}.`), " ", detail);
  show("#findings", ...others.map(item));
  document.title = `${first.title} · apex-replay`;
}

function firstSteps({ first_steps: steps, shards: [{ address }] }) {
  // A shard that listens on every address is reached under the same name as this page.
  const reachable = address.replace(/^(0\.0\.0\.0|\[::\])(?=:)/, location.hostname);
  const parts = steps.flatMap(([purpose, code]) => [
    html("dt", {}, purpose),
    html("dd", {}, html("pre", {}, code.replace(address, reachable))),
  ]);
  show("#first-steps", ...parts);
}

function reasons({ report, findings }) {
  const row = (term, words) => [html("dt", {}, term), html("dd", {}, words)];
  const isNews = ({ reason }) => !findings.some(({ detail }) => detail.includes(reason));
  const waits = report.waits.filter(isNews).flatMap(({ reason, waited_s: waited }) =>
    row("Waiting", `A learner, for ${reason} (${units.duration(waited)} so far).`),
  );
  show("#reasons", ...row("Leaving", report.leaving), ...waits);
}

// What a sum over the shards leaves out, as words to follow it.
function coverage({ report: { shards_up: up }, shards }) {
  return up < shards.length ? `on ${up} of ${shards.length} shards` : "";
}

function fill(state) {
  const { report, settings, shards } = state;
  const { capacity, sampler, alpha } = settings;
  show("#size", units.whole(report.size));
  const partly = coverage(state);
  const episodes = sum(shards.map((shard) => shard.episodes));
  const noun = episodes ? "steps" : "items";
  show("#capacity", partly ? `${noun} ${partly}` : `of ${units.count(capacity)} ${noun}`);
  show("#fill-bar", bar(report.size / ((capacity * report.shards_up) / shards.length)));
  const stored = units.size(sum(shards.map((shard) => shard.size_bytes)));
  const hot = units.size(sum(shards.map((shard) => shard.size_bytes - shard.cold_bytes)));
  const inMemory = settings.max_disk_bytes ? `, ${hot} in memory` : "";
  const exponent = shards.some((shard) => shard.uses_alpha) ? `, alpha ${alpha}` : "";
  const held = episodes ? `${units.whole(episodes)} episode${episodes > 1 ? "s" : ""} · ` : "";
  show("#sampler", `${held}${stored} stored${inMemory} · ${sampler}${exponent}`);
}

// The series as points. Each also has its `near` past, ten seconds or so, which rates are over.
export function timeline({ series, time_s, step_s }, span) {
  const points = series.start_s.map((from, index) => ({
    ...Object.fromEntries(Object.entries(series).map(([name, values]) => [name, values[index]])),
    from,
    to: Math.min(from + step_s, time_s),
  }));
  points.forEach((point, index) => {
    const before = points[index - 1];
    if (before && point.from - before.to <= 10) point.from = before.to; // a slow answer is no gap
    const near = points.slice(0, index + 1).filter((other) => other.to > point.to - 10);
    point.near = (name) => sum(near.map((other) => other[name]));
  });
  // A young service fills a shorter axis.
  const age = time_s - (points[0]?.from ?? time_s);
  const shown = [0.2, 0.4, 0.6].map((share) => share * span).find((seconds) => seconds >= age);
  return { points, from: time_s - (shown ?? span), to: time_s };
}

function rates(state, time) {
  const { report, settings } = state;
  const note = (overall) =>
    Number.isFinite(overall)
      ? `In the last 10 s; ${units.count(overall)} in all ${coverage(state)}`.trim()
      : "In the last 10 s";
  for (const [selector, name] of [["#inserts", "inserted"], ["#samples", "sampled"]]) {
    const figure = [units.count(report[`${name}_per_s`]), small("items a second")];
    card(selector, figure, note(report[name]));
    charts.line(selector, time, (point) => point.near(name) / point.near("seconds"), units.count);
  }
  const target = settings.samples_per_insert;
  const overall = note(report.sampled / report.inserted);
  card(
    "#ratio",
    [units.count(report.sampled_per_s / report.inserted_per_s), small("samples per insert")],
    target ? `${overall}, held to ${units.real(target)}` : overall,
  );
  const ratio = (point) => point.near("sampled") / point.near("inserted");
  charts.line("#ratio", time, ratio, units.count, target);
}

function waiting({ report, settings }, time) {
  const { lead } = report;
  let note = "No ratio is kept";
  if (settings.sampler === "fifo") note = "A queue holds back the faster side";
  else if (report.size < settings.min_size) {
    note = `Draws start at ${units.plural(settings.min_size, "item")}`;
  } else if (lead !== null) {
    const [ahead, most] = [Math.abs(lead), settings.ratio_tolerance].map(units.count);
    note = `${SIDES[lead > 0 ? "actors" : "learners"]} lead by ${ahead} samples; limit ${most}`;
  }
  const share = small(`${units.percent(report.held_share)} of the time`);
  card("#waiting", report.held ? [SIDES[report.held], share] : ["Nobody"], note);
  const lane = (side, other) => ({
    name: `${SIDES[side]} wait for ${other}`,
    tone: side,
    top: 1,
    valueOf: (point) => point[`${side}_waited_s`] / point.seconds,
    spell: (share) => `${side} ${units.percent(share)}`,
  });
  charts.lanes("#waiting", time, [lane("actors", "learners"), lane("learners", "actors")]);
}

function priorities({ report, settings, shards, bins }) {
  const effective = report.effective_sample_size;
  const share = units.percent(effective / report.surveyed_items);
  let figure = [units.count(effective), small("effective sample size")];
  let note = effective ? `Draws are as varied as uniform ones from ${share} of the items` : "";
  const draws = Object.keys(report.mass_bins).length ? report.mass_bins : report.item_bins;
  const isOrdered = shards.some((shard) => shard.is_ordered);
  if (isOrdered) {
    figure = ["Highest first"];
    note = "Each batch is the highest priorities, and of equals the newest";
  }
  card("#priorities", figure, note);
  const series = [
    { name: "items", kind: "faint plain", totals: report.item_bins },
    { name: "draws", kind: "solid learners", totals: draws },
  ];
  if (isOrdered) series.pop();
  find("#priorities .legend .learners").hidden = isOrdered;
  const empty = report.size ? "Counting" : "No items";
  const nothing = settings.sampler === "fifo" ? "A queue ignores priorities" : empty;
  charts.histogram("#priorities", series, bins, units.real, PRIORITY_MARKS, nothing);
}

function ages({ report, bins }) {
  const { age_p50_s: median, age_p99_s: most } = report;
  const note = most === null ? "" : `99% under ${units.duration(most)}, in the last minute`;
  card("#ages", [units.duration(median), small("median")], note);
  // The youngest thousandth would take up half of a logarithmic axis.
  const rising = Object.entries(report.age_bins).sort(([a], [b]) => a - b);
  let skipped = sum(Object.values(report.age_bins)) / 1000;
  const totals = Object.fromEntries(rising.filter(([, draws]) => (skipped -= draws) < 0));
  const series = [{ name: "draws", kind: "solid", totals }];
  charts.histogram("#ages", series, bins, units.duration, AGE_MARKS, "No draws in the last minute");
}

function waste({ report }, time) {
  const { stale_updates: stale, refusals, sampled, written, stale_writes: late } = report.recent;
  const writes = written || late ? `; ${units.count(written)} writes, ${units.count(late)} stale` : "";
  const share = stale && sampled ? `; ${units.percent(stale / sampled)} of draws` : "";
  card(
    "#waste",
    [units.count(stale), small("stale"), units.count(refusals), small("refused")],
    `In the last minute${share}${writes}`,
  );
  const lane = (name, key, tone, word) => ({
    name,
    tone,
    valueOf: (point) => point[key],
    spell: (value) => `${units.whole(value)} ${word}`,
  });
  charts.lanes("#waste", time, [
    lane("Updates of items that were gone", "stale_updates", "plain", "stale"),
    lane("Requests refused", "refusals", "warning", "refused"),
  ]);
}

// Unlike the warning, this stays, so that a restart in the night is still seen in the morning.
function restartsOf({ restarts, lost_items: lost, uptime_s: uptime, problem }) {
  if (!restarts) return "";
  const words = [units.plural(restarts, "restart")];
  if (lost) words.push(`${units.plural(lost, "item")} lost`);
  if (!problem) words.push(`up for ${units.duration(uptime)}`);
  return html("div", { class: "restarts" }, words.join(", "));
}

function shards({ shards, settings, old_restarts: oldRestarts }) {
  show("#shards .note", oldRestarts ?? "");
  const isQueue = settings.sampler === "fifo";
  const pull = (s) => (isQueue ? s.sampled_per_s : s.mass);
  // Under "top", no shard knows how much of what it offers is taken.
  const share = (s) => (s.is_ordered ? NaN : pull(s) / sum(shards.map(pull)));
  const sharers = isQueue ? 1 : shards.length;
  const gauge = (value, most, spell, tone) => [
    spell(value),
    small(`of ${spell(most)}`),
    bar(value / most, tone),
  ];
  const diskLimit = settings.max_disk_bytes / sharers;
  // A shard may hold more than an equal part of the capacity, while others hold less.
  const fullBar = Math.max(settings.capacity / sharers, ...shards.map((s) => s.size));
  const columns = [
    ["Items", "", (s) => [units.count(s.size), bar(s.size / fullBar, "actors")]],
    ["In memory", "", (s) => gauge(s.memory_bytes, s.max_bytes, units.size, "plain")],
    ["Share of draws", "", (s) => [units.percent(share(s)), bar(share(s), "learners")]],
    ["In/s", "number", (s) => [units.count(s.inserted_per_s)]],
    ["Out/s", "number", (s) => [units.count(s.sampled_per_s)]],
    ["Process", "number", (s) => [units.size(s.resident_bytes)]],
    ["CPU", "number", (s) => [units.percent(s.cores), s.kernels === "c" ? "" : small("NumPy")]],
  ];
  if (shards.some((shard) => shard.episodes)) {
    columns.push(["Episodes", "number", (s) => [units.count(s.episodes)]]);
  }
  if (shards.some((shard) => shard.disk_bytes || shard.disk_problem)) {
    const failing = () => html("span", { class: "problem" }, "Failing");
    const used = (s) =>
      diskLimit ? gauge(s.disk_bytes, diskLimit, units.size, "plain") : [units.size(s.disk_bytes)];
    const disk = (s) => (s.disk_problem ? [failing()] : used(s));
    if (diskLimit) columns.splice(2, 0, ["On disk", "", disk]);
    else columns.push(["Disk", "number", disk]);
  }
  const heads = columns.map(([name, kind]) => html("th", { class: kind }, name));
  show("#shards thead", html("tr", {}, html("th", {}, "Shard"), ...heads));
  const row = (shard, index) => {
    const cells = shard.problem
      ? [html("td", { class: "problem whole", colspan: columns.length }, `Down: ${shard.problem}`)]
      : columns.map(([name, kind, cell]) =>
          html("td", { class: kind, "data-label": name }, ...cell(shard)),
        );
    const address = [html("b", {}, `${index}`), small(shard.address)];
    const name = html("td", { class: "whole" }, ...address, restartsOf(shard));
    return html("tr", {}, name, ...cells);
  };
  show("#shards tbody", ...shards.map(row));
}

function actors({ report }) {
  const latest = report.params_age_s;
  card(
    "#actors",
    [units.whole(report.actor_count), small("connected")],
    latest === null ? "No params published" : `Latest params are ${units.duration(latest)} old`,
  );
  const listed = report.actors.slice(0, LISTED_ACTORS);
  const oldest = Math.max(10, ...listed.map((actor) => actor.params_age_s));
  const rows = listed.map(({ name, silent_s, params_age_s: age, is_behind }) => {
    const words = [age === null ? "no params" : `params ${units.duration(age)} old`];
    if (silent_s >= 10) words.push(`silent ${units.duration(silent_s)}`);
    return html(
      "li",
      { class: is_behind ? "warning" : "" },
      html("span", { title: name }, name || "unnamed"),
      html("span", {}, words.join(", ")),
      age === null ? "" : bar(age / oldest),
    );
  });
  const more = report.actor_count - listed.length;
  if (more) rows.push(html("li", { class: "more" }, `and ${units.whole(more)} more, none older`));
  show("#actors ul", ...rows);
}

export const ALL = [
  firstSteps, reasons, fill, rates, waiting, priorities, ages, waste, shards, actors, topItems,
];
