// What restarts of the whole service have done to each table.
//
// The service counts its shards' restarts, but forgets everything when it restarts itself. So the
// page remembers what each table held, for as long as its tab is open.

import { withStorage } from "./dom.js";
import * as units from "./units.js";

const KEY = "apex-replay tables";
const GRAVE = ["failing", "warning"];

// By table: the service's `run`, the table's `parts` on its shards, and its `restarts` if any.
const tables = new Map(withStorage((storage) => JSON.parse(storage.getItem(KEY))));

// A part is null if its shard has never answered.
const total = (parts, name) => parts.reduce((sum, part) => sum + (part?.[name] ?? 0), 0);
const without = (parts, others) =>
  parts.filter((part) => part && !others.some((other) => other?.process === part.process));

function remember({ run_id: run, time_s: now }, { name, parts }) {
  const before = tables.get(name);
  let restarts = before?.restarts;
  if (before && before.run !== run) {
    if (parts.includes(null)) return; // what came back is not known until every shard answers
    // In a cluster, the other machines' shards may have gone on running.
    const [ended, started] = [without(before.parts, parts), without(parts, before.parts)];
    const hasDataDir = started.some((part) => part.has_data_dir);
    const held = total(ended, "size");
    restarts = {
      count: (restarts?.count ?? 0) + 1,
      lost: (restarts?.lost ?? 0) + (hasDataDir ? 0 : held),
      lostByShards: (restarts?.lostByShards ?? 0) + total(before.parts, "lost_items"),
      held,
      hasDataDir,
      restored: total(started, "restored_items"),
      isWhole: started.length === parts.length,
      at: Math.max(...started.map((part) => part.started_at)),
      noticedAt: now, // which is later if the tab was hidden
    };
  }
  tables.set(name, { run, parts, restarts });
}

function finding({ count, lost, lostByShards, held, hasDataDir, restored, isWhole, at }, now) {
  const who = isWhole ? "The service" : "Part of the service";
  const times = count > 1 ? ` ${units.whole(count)} times, the last` : "";
  const title = `${who} restarted${times} ${units.duration(Math.max(now - at, 1))} ago`;
  const before = `held ${units.plural(held, "item")} when this page last saw it`;
  const inAll = `lost ${units.plural(lost, "item")} in all`;
  let detail = `It ${count > 1 ? inAll : before}, and came back empty, since there is no data_dir.`;
  if (hasDataDir) {
    const after = `restored ${units.plural(restored, "item")} from the data directory`;
    detail = `${count > 1 ? "The last time, it" : "It"} ${before}, and ${after}.`;
    if (lost) detail += ` Without one, it ${inAll}.`;
  }
  if (lostByShards) {
    detail += ` Earlier restarts of its shards lost ${units.plural(lostByShards, "item")} more.`;
  }
  return { level: "warning", title, detail };
}

// Adds the restarts to the state: as a finding for a while, and after that as `old_restarts`.
export function addTo(state) {
  for (const table of state.tables) {
    remember(state, table);
    const { restarts } = tables.get(table.name);
    if (!restarts) continue;
    const isRecent = state.time_s - restarts.noticedAt < state.restart_shown_s;
    if (isRecent && !GRAVE.includes(table.level)) table.level = "warning";
    if (table.name !== state.table) continue;
    const own = finding(restarts, state.time_s);
    if (isRecent) state.findings = amongFindings(own, state);
    else state.old_restarts = `${own.title}. ${own.detail}`;
  }
  withStorage((storage) => storage.setItem(KEY, JSON.stringify([...tables])));
}

// As in the service's own list, the only calm finding that stays is that of an empty table.
function amongFindings(own, { findings, first_steps: firstSteps }) {
  const ofLevel = (level) => findings.filter((each) => each.level === level);
  const calm = firstSteps.length ? ofLevel("idle") : [];
  return [...ofLevel("failing"), own, ...ofLevel("warning"), ...calm];
}
