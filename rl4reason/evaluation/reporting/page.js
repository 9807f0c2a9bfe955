// Plots any metric, and searches, filters and sorts the rollouts. `page.py` writes the data.
// A model's text reaches the page only as text nodes.
"use strict";
const PAGE_ROWS = 50, SECONDS_TO_RELOAD = 15;
// Those of Matplotlib, so that a method has one colour in all the plots.
const COLOURS = ["1f77b4", "ff7f0e", "2ca02c", "d62728", "9467bd", "8c564b", "e377c2", "7f7f7f", "bcbd22", "17becf"];

const byId = id => document.getElementById(id);
const figure = x => x === null || x === undefined ? "\u2013" : String(+x.toPrecision(3));

function element(tag, attributes, ...children) {
  const isSvg = ["line", "polyline", "circle", "text"].includes(tag);
  const made = isSvg ? document.createElementNS(byId("plot").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function addOptions(select, names) {
  select.append(...Array.from(names, name => element("option", {value: name}, name)));
}

// The choices live in the address, so that they outlast a reload and can be sent to someone.
const choices = new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");

function remember(name, value) {
  value === "" ? choices.delete(name) : choices.set(name, value);
  if (window === window.top) history.replaceState(null, "", `#${choices}`);
}

async function readData() {
  const bytes = Uint8Array.from(atob(byId("data").content.textContent), x => x.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Returns round numbers that cover `values`, and a function from a value to its place.
function axis(values, from, to, leastUnit) {
  let low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  if (high - low <= 1e-9 * Math.abs(high)) [low, high] = [low - (Math.abs(low) || 1), high + (Math.abs(high) || 1)];
  const rough = (high - low) / 6, power = 10 ** Math.floor(Math.log10(rough));
  const unit = Math.max(leastUnit, power * [1, 2, 5, 10].find(x => x * power >= rough));
  const first = Math.floor(low / unit), count = Math.ceil(high / unit) - first;
  const ticks = Array.from({length: count + 1}, (_, i) => +((first + i) * unit).toPrecision(10));
  return [ticks, x => from + (to - from) * (x / unit - first) / count];
}

function drawMetric(data, name) {
  const methods = data.metrics[name], points = methods.flat(2), parts = [];
  const [steps, x] = axis(points.map(point => point[0]), 75, 880, 1);
  const [values, y] = axis(points.map(point => point[1]), 285, 10, 0);
  for (const value of values) {
    parts.push(element("line", {x1: 75, x2: 880, y1: y(value), y2: y(value), stroke: "#ddd"}));
    parts.push(element("text", {x: 68, y: y(value) + 4, "text-anchor": "end"}, String(value)));
  }
  for (const step of steps) parts.push(element("text", {x: x(step), y: 302, "text-anchor": "middle"}, String(step)));
  parts.push(element("text", {x: 478, y: 317, "text-anchor": "middle"}, "steps"));
  const colour = index => `#${COLOURS[index % COLOURS.length]}`;
  methods.forEach((curves, index) => curves.forEach((curve, place) => {
    const path = curve.map(([step, value]) => `${x(step)},${y(value)}`).join(" "), [step, value] = curve.at(-1);
    const weight = place ? {opacity: 0.3} : {"stroke-width": 2};
    parts.push(element("polyline", {points: path, fill: "none", stroke: colour(index), ...weight}));
    if (!place) parts.push(element("circle", {cx: x(step), cy: y(value), r: 3, fill: colour(index)}));
  }));
  byId("plot").replaceChildren(...parts);
  byId("legend").replaceChildren(...data.methods.map((text, i) => element("span", {style: `color: ${colour(i)}`}, text)));
}

function showMetrics(data) {
  const select = byId("metric"), names = Object.keys(data.metrics);
  addOptions(select, names);
  select.value = [choices.get("metric"), "reward", names[0]].find(name => names.includes(name));
  select.oninput = () => { remember("metric", select.value); drawMetric(data, select.value); };
  drawMetric(data, select.value);
}

function responseOf(row) {
  const given = text => element("span", {class: "given"}, text);
  if (row.turns) return row.turns.flatMap(turn => [turn.text, "\n", ...turn.reply ? [given(turn.reply), "\n"] : []]);
  const prefix = row.prefix && row.response.startsWith(row.prefix) ? row.prefix : "";
  return [given(prefix), row.response.slice(prefix.length)];
}

function showRollouts(data) {
  const form = byId("filters"), fields = form.elements, rows = [];
  for (const group of data.groups) {
    group.id = `${group.run}/${group.step}/${group.group}`;
    group.words = `${group.asked ?? group.question}\n${group.problem_id}`.toLowerCase();
    for (const row of group.rollouts) {
      const replies = (row.turns ?? []).map(turn => turn.reply).join("\n");
      rows.push(Object.assign(row, {group, step: group.step, words: (row.response + replies).toLowerCase()}));
    }
  }
  const terms = new Set();
  for (const row of rows) for (const name in row.terms) terms.add(name);
  const keys = new Map(["step", "reward", "advantage", "tokens"].map(name => [name, row => row[name]]));
  for (const name of terms) keys.set(`term: ${name}`, row => row.terms[name]);
  addOptions(fields.run, new Set(data.groups.map(group => group.run)));
  addOptions(fields.finish, new Set(rows.map(row => row.finish).filter(Boolean)));
  addOptions(fields.sort, keys.keys());

  const brief = (text, more = "") => element("td", {class: `brief ${more}`}, text);
  const long = (...parts) => element("td", {class: "text"}, element("div", {}, ...parts));
  const link = group => Object.assign(element("a", {}, String(group.step)), {onclick: () => choose({group: group.id, sort: "reward"})});
  const columns = [
    ["Run", fields.run.length > 2, row => element("td", {}, row.group.run)],
    ["Step", true, row => brief(link(row.group))],
    ["Reward", true, row => brief(figure(row.reward))],
    ["Verdict", rows.some(row => row.right !== null), row => brief({true: "right", false: "wrong"}[row.right] ?? "")],
    ["Advantage", rows.some(row => row.advantage !== null), row => row.group.trained === false ? brief("not trained on")
      : brief(figure(row.advantage), row.advantage > 0 ? "up" : row.advantage < 0 ? "down" : "")],
    ["Terms", terms.size > 1, row => brief(Object.entries(row.terms).map(([name, x]) => `${name.slice(0, 30)} ${figure(x)}`).join("\n"))],
    ["Tokens", true, row => brief(`${row.tokens ?? ""}${row.revealed ? `\n+${row.revealed} given` : ""}\n${row.finish ?? ""}`)],
    ["Question", true, row => long(row.group.asked ?? row.group.question, element("div", {class: "note"}, `Answer: ${row.group.answer}`))],
    ["Response", true, row => long(...responseOf(row))],
  ].filter(column => column[1]);

  let found = [], start = 0;
  function draw() {
    const header = element("tr", {}, ...columns.map(([name]) => element("th", {}, name)));
    const shown = found.slice(start, start + PAGE_ROWS);
    byId("found").replaceChildren(header, ...shown.map(row => element("tr", {}, ...columns.map(column => column[2](row)))));
    const part = found.length > PAGE_ROWS ? `, from number ${(start + 1).toLocaleString("en")} on` : "";
    byId("count").textContent = `${found.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rollouts${part}.`;
    byId("earlier").disabled = !start;
    byId("later").disabled = start + PAGE_ROWS >= found.length;
  }

  function filter() {
    const f = Object.fromEntries(new FormData(form)), text = f.text.toLowerCase();
    const within = (x, low, high) => (low === "" || (x !== null && x >= +low)) && (high === "" || (x !== null && x <= +high));
    found = rows.filter(row => (!f.run || row.group.run === f.run) && (!f.group || row.group.id === f.group)
      && (!f.verdict || row.right === (f.verdict === "right")) && (!f.finish || row.finish === f.finish)
      && within(row.reward, f.low, f.high) && within(row.step, f.first, f.last)
      && (!text || row.words.includes(text) || row.group.words.includes(text)));
    const key = keys.get(f.sort) ?? keys.get("step"), sign = f.order === "lowest first" ? 1 : -1;
    for (const row of found) row.rank = sign * (key(row) ?? sign * Number.MAX_VALUE);  // What is missing goes last.
    found.sort((a, b) => a.rank - b.rank);
    for (const [name, value] of Object.entries(f)) remember(name, value);
    start = 0;
    draw();
  }

  function choose(values) {
    form.reset();
    for (const [name, value] of Object.entries({group: "", ...values})) {
      if (fields.namedItem(name)) fields.namedItem(name).value = value;
    }
    filter();
  }

  const rewards = rows.map(row => row.reward).filter(x => x !== null);
  const mean = rewards.reduce((a, b) => a + b, 0) / rewards.length;
  form.oninput = filter;
  form.onsubmit = event => event.preventDefault();
  byId("clear").onclick = () => choose({});
  byId("suspects").onclick = () => choose({verdict: "wrong", low: +mean.toPrecision(3), sort: "reward"});
  byId("earlier").onclick = () => { start -= PAGE_ROWS; draw(); };
  byId("later").onclick = () => { start += PAGE_ROWS; draw(); };
  choose(Object.fromEntries(choices));
}

function reloadWhenLeftAlone() {
  let timer;
  const postpone = () => { clearTimeout(timer); timer = setTimeout(() => location.reload(), 1000 * SECONDS_TO_RELOAD); };
  for (const name of ["pointermove", "keydown", "wheel"]) addEventListener(name, postpone);
  postpone();
}

readData().then(data => {
  if (byId("metric")) showMetrics(data);
  if (byId("filters")) showRollouts(data);
  if (byId("live")) reloadWhenLeftAlone();
});
