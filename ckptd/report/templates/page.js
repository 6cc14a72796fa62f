"use strict";
// Names reach the page only as text nodes and attribute values, never as markup.

const { runs, texts } = JSON.parse(document.getElementById("plots").textContent);
const table = document.getElementById("table");
const HEIGHT = 220, TOP = 16, RIGHT = 16, BOTTOM = 40, LEFT = 64, UNSCORED_STRIP = 28;
const DOT = "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0";
// Each mark has a shape of its own, so that none depends on colour.
const MARKS = {
  kept: { label: "kept", shape: DOT },
  surplus: { label: "surplus", shape: DOT, outline: true },
  best: { label: "best", shape: "M0-13L13 0L0 13L-13 0Z", outline: true },
  resume: { label: "resume point", shape: "M-6-6H6V6H-6Z", outline: true },
  suspect: { label: "suspect", shape: "M0-10L9 6H-9Z", outline: true },
  damaged: { label: "damaged or rejected", shape: "M-7-7L7 7M7-7L-7 7", outline: true },
  trash: { label: "in the trash", shape: "M-4-3H4L0 4Z" },
  mirrored: { label: "mirrored", shape: "M-6 9H6V12H-6Z" },
};

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const symbol = (mark) => svg("path", { d: MARKS[mark].shape, class: MARKS[mark].outline ? `${mark} outline` : mark });
const rounded = (number) => String(Number(number.toPrecision(4)));

// The plot of one run

function savesOf(rows) {
  const saves = rows.map(([step, score, ...numbers]) => {
    const [name, series, size, marks, why] = numbers.map((number) => texts[number]);
    return { step, score, name, series, size, why, marks: marks.split(" ") };
  });
  // A save without a step, such as a final model, goes after the others.
  const steps = saves.filter((save) => save.step !== null).map((save) => save.step);
  const [first, last] = steps.length ? range(steps) : [0, 0];
  let beyond = 0;
  for (const save of saves) save.place = save.step ?? last + (++beyond * (last - first || 1)) / 12;
  return saves.sort((one, other) => one.place - other.place);
}

function range(numbers) {
  return [numbers.reduce((a, b) => Math.min(a, b)), numbers.reduce((a, b) => Math.max(a, b))];
}

function scale([low, high], from, to) {
  // Halved, since the difference of two huge scores could overflow.
  return (value) => from + (to - from) * (low === high ? 0.5 : (value / 2 - low / 2) / (high / 2 - low / 2));
}

function describe(save, counts, metric) {
  const facts = [save.step === null ? "" : `${counts} ${save.step}`, save.score === null ? "" : `${metric} ${save.score}`, save.size];
  const marks = save.marks.map((mark) => MARKS[mark].label).join(", ");
  return `${save.name} (${facts.filter(Boolean).join(", ")}) is ${marks}: ${save.why}`;
}

function chart(saves, counts, metric, width, readout) {
  const scored = saves.filter((save) => save.score !== null);
  const height = scored.length ? HEIGHT : TOP + UNSCORED_STRIP + BOTTOM;
  const floor = height - BOTTOM, right = width - RIGHT;
  const picture = svg("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": "Saves" });
  const label = (x, y, anchor, words) => picture.append(svg("text", { x, y, "text-anchor": anchor }, words));
  const gridLine = (y, words) => {
    picture.append(svg("line", { x1: LEFT, x2: right, y1: y, y2: y }));
    label(LEFT - 6, y + 4, "end", words);
  };
  const x = scale(range(saves.map((save) => save.place)), LEFT + 14, right);
  let y = null;
  if (scored.length) {
    const [low, high] = range(scored.map((save) => save.score));
    y = scale([low, high], scored.length < saves.length ? floor - UNSCORED_STRIP : floor, TOP);
    for (const score of new Set([low, low / 2 + high / 2, high])) gridLine(y(score), rounded(score));
  }
  if (scored.length < saves.length) gridLine(floor, "no score");
  let lastLabel = -Infinity;
  for (const save of saves.filter((save) => save.step !== null)) {
    if (x(save.place) - lastLabel > 80) label((lastLabel = x(save.place)), floor + 26, "middle", String(save.step));
  }
  label(LEFT - 22, floor + 26, "end", counts);
  for (const series of new Set(scored.map((save) => save.series))) {
    const points = scored.filter((save) => save.series === series).map((save) => `${x(save.place)},${y(save.score)}`);
    picture.append(svg("polyline", { points: points.join(" ") }));
  }
  const points = saves.map((save) => {
    const words = describe(save, counts, metric);
    const place = `translate(${x(save.place)} ${save.score === null ? floor : y(save.score)})`;
    const point = svg("g", { transform: place, tabindex: -1, role: "img", "aria-label": words }, svg("circle", { r: 14 }), ...save.marks.map(symbol));
    for (const event of ["mouseenter", "focus"]) point.addEventListener(event, () => (readout.textContent = words));
    return picture.appendChild(point);
  });
  // One stop for the Tab key, and the arrow keys from there.
  points.at(-1).tabIndex = 0;
  picture.addEventListener("keydown", (event) => {
    const at = points.indexOf(event.target);
    const next = points[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: points.length - 1 }[event.key]];
    if (!next) return;
    event.preventDefault();
    [event.target.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
  });
  return picture;
}

function addPlot(body, [evidence, counts, metric, rows]) {
  const saves = savesOf(rows), [, name, mode] = texts[metric].match(/^(.*):(min|max)$/) ?? [];
  const ranking = name ? ` The plot shows ${name}, for which ${mode === "min" ? "lower" : "higher"} is better.` : "";
  const state = `It is ${body.querySelector("i").textContent}: ${texts[evidence].replaceAll("`", "")}.`;
  const cell = html("td", { colspan: 7 }, html("p", {}, state + (saves.length ? ranking : "")));
  body.append(html("tr", { class: "plot" }, cell));
  if (!saves.length) return;
  const readout = html("p", { class: "readout" }, "Point at a save to see why it is there, or reach it with Tab and the arrow keys.");
  const used = Object.keys(MARKS).filter((mark) => saves.some((save) => save.marks.includes(mark)));
  const keys = used.map((mark) => html("span", {}, svg("svg", { viewBox: "-14 -14 28 28" }, symbol(mark)), " ", MARKS[mark].label));
  cell.append(chart(saves, texts[counts], name, cell.firstChild.clientWidth, readout), html("p", { class: "legend" }, ...keys), readout);
}

// The table of runs

function sortBy(heading) {
  const column = heading.cellIndex, isNumber = heading.classList.contains("number");
  const wasAscending = heading.hasAttribute("aria-sort") ? heading.getAttribute("aria-sort") === "ascending" : isNumber;
  const sign = wasAscending ? -1 : 1, words = new Intl.Collator("en", { numeric: true }).compare;
  table.querySelector("[aria-sort]").removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", wasAscending ? "descending" : "ascending");
  const metricOf = (cell) => cell.querySelector("small")?.textContent ?? "";
  const compare = (one, other) => {
    if (!isNumber) return sign * words(one.textContent, other.textContent);
    if (!one.dataset.n || !other.dataset.n) return !one.dataset.n - !other.dataset.n;
    // Scores of different names cannot be compared, so each name stays together.
    return words(metricOf(one), metricOf(other)) || sign * (one.dataset.n - other.dataset.n);
  };
  const bodies = [...table.tBodies].sort((one, other) => compare(one.rows[0].cells[column], other.rows[0].cells[column]));
  for (const body of bodies) table.append(body);
}

function filter() {
  const [name, owner, state] = ["name", "owner", "state"].map((id) => document.getElementById(id).value);
  const words = name.toLowerCase().split(/\s+/);
  let count = 0;
  for (const body of table.tBodies) {
    const cells = body.rows[0].cells;
    const isShown =
      words.every((word) => cells[0].textContent.toLowerCase().includes(word)) &&
      (!owner || cells[1].textContent === owner) &&
      (!state || Boolean(cells[2].querySelector(`.${state}`)));
    body.hidden = !isShown;
    count += isShown;
  }
  document.getElementById("shown").textContent = `${count} of ${runs.length} shown`;
}

if (table) {
  for (const button of table.tHead.querySelectorAll("button")) button.addEventListener("click", () => sortBy(button.parentNode));
  document.querySelector(".filters").addEventListener("input", filter);
  [...table.tBodies].forEach((body, index) => {
    const button = body.querySelector("button");
    button.setAttribute("aria-expanded", false);
    button.addEventListener("click", () => {
      const plot = body.querySelector(".plot");
      if (plot) plot.remove();
      else addPlot(body, runs[index]);
      button.setAttribute("aria-expanded", !plot);
    });
    if (runs.length <= 3) button.click();
  });
}

for (const command of document.querySelectorAll(".command")) {
  const button = command.appendChild(html("button", {}, "Copy"));
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(command.firstChild);
    // A page that is served over plain HTTP has no clipboard.
    await navigator.clipboard?.writeText(command.firstChild.textContent);
    button.textContent = navigator.clipboard ? "Copied" : "Selected";
  });
}
