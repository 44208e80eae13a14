// The cards of the items with the highest priorities.

import { find, html, show } from "./dom.js";
import * as units from "./units.js";

// The items stay still under a mouse, so that one can be read. A tap leaves :hover on, so a finger
// does not count.
let isMouse = false;
for (const kind of ["pointermove", "pointerdown"]) {
  addEventListener(kind, (event) => (isMouse = event.pointerType === "mouse"));
}

// Any card's button unfolds them all, so that they stay unfolded when other items take their place.
addEventListener("click", ({ target }) => {
  const button = target.closest("#top button");
  if (!button) return;
  find("#top").classList.toggle("unfolded");
  button.closest("li").scrollIntoView({ block: "nearest" });
});

export function topItems({ top_items: items, report, settings, table }) {
  const list = find("#top ol");
  find("#top").hidden = settings.sampler === "fifo";
  const isPointedAt = (isMouse && list.matches(":hover")) || list.querySelector(":focus-visible");
  const isPaused = isPointedAt && list.dataset.table === table;
  show("#top .legend", isPaused ? "Paused while you point at it" : "");
  if (isPaused) return;
  list.dataset.table = table;
  const none = report.size ? "None with a priority above 0 yet" : "None yet";
  let note = items ? none : "Looking";
  if (items?.length) {
    const hasStacks = items.some((item) => item.pictures.some((picture) => picture.stack.length));
    note = hasStacks ? "The last frame of each stack is the large one" : "";
  }
  show("#top > .note", note);
  show("#top ol", ...(items ?? []).map(card));
}

function card({ key, shard, priority, age_s, reason, pictures, values }) {
  const folded = [...pictures, ...values].filter((field) => !field.is_open).length;
  const more = html(
    "button",
    {},
    html("span", { class: "unfold" }, `Show ${units.plural(folded, "more field")}`),
    html("span", { class: "folded" }, "Show fewer"),
  );
  return html(
    "li",
    {},
    html("h3", {}, priority),
    html("p", {}, `${units.duration(age_s)} old · shard ${shard}`),
    html("p", { class: "key", title: "Its key" }, key),
    reason ? html("p", { class: "reason" }, reason) : "",
    ...pictures.map(picture),
    values.length ? html("dl", {}, ...values.map(value)) : "",
    folded ? more : "",
  );
}

function picture({ name, note, last_frame: lastFrame, stack, is_open: isOpen }) {
  const small = (src, index) => html("img", { src, alt: `Frame ${index + 1} of ${stack.length}` });
  return html(
    "figure",
    { class: isOpen ? "" : "folded" },
    html("img", { src: lastFrame, alt: name }),
    stack.length ? html("div", { class: "stack" }, ...stack.map(small)) : "",
    html("figcaption", {}, html("b", {}, name), " ", html("span", {}, note)),
  );
}

function value({ name, text, note, is_open: isOpen }) {
  const isProse = text.includes("\n") || text.length > 60;
  const ownWords = note ? [text ? " " : "", html("small", {}, note)] : [];
  return html(
    "div",
    { class: isOpen ? "" : "folded" },
    html("dt", {}, name),
    html("dd", { class: isProse ? "prose" : "" }, html("bdi", {}, text), ...ownWords),
  );
}
