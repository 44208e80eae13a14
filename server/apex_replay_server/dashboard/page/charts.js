// Charts in SVG, drawn at the size of their box. Each says what is under the pointer.

import { find, html, svg } from "./dom.js";
import * as units from "./units.js";

const LEFT = 38;
const BOTTOM = 18;
const pointers = new WeakMap();

// `draw(width, floor)` returns the shapes, and a function from an x to the words for it.
function chart(selector, draw) {
  const box = find(`${selector} .chart`);
  const [width, height] = [box.clientWidth, box.clientHeight];
  if (!width) return; // its card is hidden
  const { shapes, tell } = draw(width, height - BOTTOM);
  const point = () => {
    box.querySelectorAll(".tip, .cursor").forEach((old) => old.remove());
    const x = pointers.get(box);
    const words = x === undefined ? null : tell?.(x);
    if (!words) return;
    const tip = html("div", { class: "tip" }, words);
    box.firstChild.append(svg("line", { class: "cursor", x1: x, x2: x, y2: height - BOTTOM }));
    box.append(tip);
    tip.style.left = `${clamp(x - tip.offsetWidth / 2, 0, width - tip.offsetWidth)}px`;
  };
  box.onpointermove = (event) => {
    pointers.set(box, event.clientX - box.getBoundingClientRect().left);
    point();
  };
  box.onpointerleave = () => {
    pointers.delete(box);
    point();
  };
  box.replaceChildren(svg("svg", { width, height, "aria-hidden": true }, ...shapes));
  point();
}

const clamp = (value, low, high) => Math.max(Math.min(value, high), low);
const label = (x, y, words, anchor) => svg("text", { x, y, "text-anchor": anchor }, words);
const rule = (kind, x1, x2, y) => svg("line", { class: kind, x1, x2, y1: y, y2: y });

function rect(kind, x, y, width, height, rx = 0) {
  return svg("rect", { class: kind, x, y, width: Math.max(width, 0), height, rx });
}

// The next round number whose half is round too.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value * 0.999);
}

function levels(width, floor, top, spell) {
  return [0, 0.5, 1].flatMap((share) => {
    const y = Math.round(floor - share * (floor - 6)) + 0.5;
    return [rule("grid", LEFT, width, y), label(LEFT - 6, y + 4, spell(share * top), "end")];
  });
}

function timeAxis({ from, to, points }, left, width, floor) {
  const x = (time) => left + ((width - left) * (clamp(time, from, to) - from)) / (to - from);
  const shapes = [
    label(left, floor + 15, `${units.duration(to - from)} ago`, "start"),
    label(width, floor + 15, "now", "end"),
  ];
  const at = (place) => points.find((point) => x(point.from) <= place && place <= x(point.to));
  return { x, shapes, at };
}

// Neighbouring points that pass the test.
function runs(points, test) {
  const found = [];
  points.forEach((point, index) => {
    if (!test(point)) return;
    const before = points[index - 1];
    if (before && test(before) && before.to === point.from) found.at(-1).push(point);
    else found.push([point]);
  });
  return found;
}

export function line(selector, time, valueOf, spell, target = 0) {
  chart(selector, (width, floor) => {
    const { x, shapes, at } = timeAxis(time, LEFT, width, floor);
    const known = runs(time.points, (point) => Number.isFinite(valueOf(point)));
    const top = roundUp(Math.max(1.15 * target, ...known.flat().map(valueOf)) || 1);
    const y = (value) => floor - ((floor - 6) * value) / top;
    shapes.push(...levels(width, floor, top, spell));
    for (const run of runs(time.points, (point) => point.shard_down_s)) {
      shapes.push(rect("outage", x(run[0].from), 6, x(run.at(-1).to) - x(run[0].from), floor - 6));
    }
    for (const run of known) {
      const start = `M${x(run[0].from)},${y(valueOf(run[0]))}`;
      const path = start + run.map((point) => `L${x(point.to)},${y(valueOf(point))}`).join("");
      shapes.push(svg("path", { class: "area", d: `${path}V${floor}H${x(run[0].from)}Z` }));
      shapes.push(svg("path", { class: "line", d: path }));
    }
    if (target) shapes.push(rule("target", LEFT, width, y(target)));
    const words = (point) => point && `${spell(valueOf(point))} at ${units.clock(point.to)}`;
    return { shapes, tell: (place) => words(at(place)) };
  });
}

// Rows over time. Each has a `name`, a `tone`, `valueOf`, `spell`, and perhaps its `top` value.
export function lanes(selector, time, rows) {
  chart(selector, (width, floor) => {
    const { x, shapes, at } = timeAxis(time, 0, width, floor);
    const each = floor / rows.length;
    const height = each - 24;
    rows.forEach(({ name, tone, valueOf, top }, row) => {
      const base = (row + 1) * each;
      const most = top ?? Math.max(...time.points.map(valueOf));
      shapes.push(label(0, base - height - 5, name, "start"));
      shapes.push(rect("track", 0, base - height, width, height, 3));
      for (const run of runs(time.points, (point) => valueOf(point) > 0)) {
        const y = (point) => base - clamp((height * valueOf(point)) / most, 1.5, height);
        const steps = run.map((point) => `V${y(point)}H${x(point.to)}`);
        const d = `M${x(run[0].from)},${base}${steps.join("")}V${base}Z`;
        shapes.push(svg("path", { class: `solid ${tone}`, d }));
      }
    });
    const words = (point) =>
      point &&
      `${rows.map((row) => row.spell(row.valueOf(point))).join(", ")} at ${units.clock(point.to)}`;
    return { shapes, tell: (place) => words(at(place)) };
  });
}

// Shares on a logarithmic axis. `series` have a `name`, a `kind`, and `totals` by bin number.
export function histogram(selector, series, { per_doubling, lowest }, spell, marks, nothing) {
  chart(selector, (width, floor) => {
    const numbers = series.flatMap(({ totals }) => Object.keys(totals).map(Number));
    if (!numbers.length) {
      const words = label(width / 2, floor / 2 + 4, nothing, "middle");
      return { shapes: [rule("grid", 0, width, floor + 0.5), words] };
    }
    const edge = (number) => 2 ** (number / per_doubling);
    const { first, merged, columns } = layOut(numbers, lowest, (width - LEFT) / 6 / series.length);
    const shares = series.map(({ totals }) => {
      const own = new Array(columns).fill(0);
      const sum = Object.values(totals).reduce((a, b) => a + b, 0);
      for (const [number, total] of Object.entries(totals)) {
        own[Math.max(Math.floor((number - first) / merged), 0)] += total / sum;
      }
      return own;
    });
    const top = roundUp(Math.max(...shares.flat()));
    const step = (width - LEFT) / columns;
    const shapes = levels(width, floor, top, units.percent);
    const thick = (step - Math.max(1, step / 6)) / series.length;
    shares.forEach((own, index) =>
      own.forEach((share, column) => {
        const height = share && Math.max(((floor - 6) * share) / top, 1.5);
        const x = LEFT + column * step + index * thick;
        if (share) shapes.push(rect(series[index].kind, x, floor - height, thick, height, 1));
      }),
    );
    const hasZeros = numbers.includes(lowest);
    let free = LEFT + (hasZeros ? step + 24 : 0);
    if (hasZeros) shapes.push(label(LEFT + step / 2, floor + 15, "0", "middle"));
    for (const mark of marks) {
      const x = LEFT + ((per_doubling * Math.log2(mark) - first + 1) / merged) * step;
      if (x < free || x > width - 8) continue;
      shapes.push(svg("line", { class: "grid", x1: x, x2: x, y1: floor, y2: floor + 4 }));
      shapes.push(label(x, floor + 15, spell(mark), "middle"));
      free = x + 46;
    }
    const tell = (place) => {
      const column = Math.floor((place - LEFT) / step);
      if (column < 0 || column >= columns) return null;
      const [low, high] = [0, 1].map((end) => spell(edge(first - 1 + (column + end) * merged)));
      const parts = series.map(({ name }, i) => `${units.percent(shares[i][column])} of ${name}`);
      return `${hasZeros && !column ? "0" : `${low} to ${high}`}: ${parts.join(", ")}`;
    };
    return { shapes, tell };
  });
}

// Merges bins until they fit. Zeros get the first column, with a gap after it.
function layOut(numbers, lowest, room) {
  const positive = numbers.filter((number) => number > lowest);
  const [low, high] = positive.length ? [Math.min(...positive), Math.max(...positive)] : [0, 0];
  const margin = Math.max(Math.ceil((24 - (high - low)) / 2), 1);
  const merged = Math.ceil((high - low + 2 * margin) / Math.max(room, 8));
  const before = positive.length < numbers.length ? 2 : 0;
  const first = (Math.floor((low - margin) / merged) - before) * merged;
  return { first, merged, columns: Math.floor((high + margin - first) / merged) + 1 };
}
