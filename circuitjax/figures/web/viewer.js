// The viewer of the graphs of `viewer.py`. The page's address holds its state, so Back restores it.
const byId = (id) => document.getElementById(id);
const svg = d3.select("#drawing"), scene = svg.select("g");
const LEGIBLE = 1.2, LARGEST = 1.7, CAPTION = 26; // Two scales in pixels a point, and a height in points.
const zoom = d3.zoom().scaleExtent([0.1, 8]).clickDistance(4).touchable(true)
  .filter(() => (d3.event.type === "wheel" ? d3.event.ctrlKey : !d3.event.button))
  .on("zoom", () => { scene.attr("transform", d3.event.transform); showTip(null); });
const graphs = JSON.parse(byId("graphs")?.textContent ?? "[]").map((graph) => {
  const entry = ([source, target, score, name = `${source}->${target}`]) => [name, { source, target, score, name }];
  return { ...graph, nodes: new Map(Object.entries(graph.nodes)), edges: new Map(graph.edges.map(entry)) };
});
let state, drawn;

const has = (graph, name) => graph.nodes.has(name) || graph.edges.has(name);
const sizeIn = (graph) => Math.min(state.size ?? graph.first, graph.drawings.length - 1);
const boxOf = (name) => scene.selectAll(".box").filter((box) => box.name === name);
const sizesWith = (graph, name) => d3.range(graph.drawings.length).filter((size) => (
  ["boxes", "lines"].some((kind) => graph.drawings[size][kind].some((part) => part.name === name))));

function set(selection, attributes) {
  return Object.entries(attributes).reduce((chosen, [name, value]) => chosen.attr(name, value), selection);
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1)), index = (key) => given.get(key)?.match(/^\d+$/)?.[0];
  const graph = Math.min(index("graph") ?? 0, graphs.length - 1), part = given.get("part") ?? panel.attr("data-part");
  state = { graph, size: index("size"), part: has(graphs[graph], part) ? part : "", pins: given.getAll("pin") };
  show();
}

function change(changes, method = "pushState") {
  const { graph, size, part, pins } = Object.assign(state, changes);
  const entries = [["graph", graph || ""], ["size", size ?? ""], ["part", part], ...pins.map((name) => ["pin", name])];
  const address = `#${new URLSearchParams(entries.filter(([, value]) => value !== ""))}`;
  if (location.protocol !== "about:" && address !== (location.hash || "#")) history[method](null, "", address);
  show();
}

// Opens a part, or else the whole part, in the first graph that has it.
// With `grow`, the drawing grows until it shows the part.
function select(part, moveFocus = false, grow = false) {
  const graph = [state?.graph, ...graphs.keys()].find((index) => graphs[index] && has(graphs[index], part));
  if (graph === undefined) return part?.includes("@") && select(wholeName(part), moveFocus, grow);
  const larger = grow ? sizesWith(graphs[graph], part).find((size) => size >= sizeIn(graphs[graph])) : undefined;
  change({ graph, part, size: larger ?? state.size });
  if (moveFocus) panel.select("h3").node().focus({ preventScroll: true });
}

function deselect() {
  const box = svg.node().getBoundingClientRect().bottom > 0 && boxOf(state.part).node();
  change({ part: "" });
  if (box) box.focus({ preventScroll: true });
}

function pin(name) {
  change({ pins: state.pins.includes(name) ? state.pins.filter((each) => each !== name) : [...state.pins, name] });
  byId("pin").focus();
}

// Fits the drawing into its frame, but no smaller than `least`. What does not fit is panned to.
function fit(least) {
  const [left, bottom, right, top] = drawn.bounds, { clientWidth } = svg.node();
  const tall = top - bottom + (drawn.columns.length ? CAPTION : 0), wide = Math.min(LARGEST, clientWidth / (right - left));
  const { clientHeight } = svg.attr("height", tall * Math.max(LEGIBLE, wide) + 2).node();
  const scale = Math.max(least, Math.min(wide, clientHeight / tall)), spare = clientWidth - scale * (right - left);
  const x = spare > 0 ? spare / 2 : d3.min([0, d3.max([spare, clientWidth / 2 - scale * (drawn.boxes[0].x - left)])]);
  svg.call(zoom.transform, d3.zoomIdentity.translate(x - scale * left, scale * top).scale(scale));
}

function bringIntoView(box) {
  const [x, y] = d3.zoomTransform(svg.node()).apply([box.x, box.y]), { clientWidth, clientHeight } = svg.node();
  if (x < 10 || y < 10 || x > clientWidth - 10 || y > clientHeight - 10) svg.call(zoom.translateTo, box.x, box.y);
}

function draw(graph, { bounds: [, bottom, , top], columns, lines, boxes }) {
  const groups = (data, kind) => scene.append("g").selectAll("g").data(data).enter().append("g").attr("class", kind);
  const about = ({ name }) => `${name} ${scoreText(graph, graph.edges.get(name)?.score ?? graph.nodes.get(name))}`;
  scene.selectAll("*").remove();
  columns.forEach(({ left, right, caption }, index) => {
    const band = { class: "band", x: left, y: -top, width: right - left, height: top - bottom + CAPTION };
    const at = (row) => ({ x: (left + right) / 2, y: 5 + 11 * row - bottom });
    if (index % 2 === 0) set(scene.append("rect"), band);
    caption.split("\n").forEach((text, row) => set(scene.append("text"), at(row)).text(text));
  });
  const line = groups(lines, (each) => `line ${each.kind}`);
  set(line.append("path"), { class: "reach", d: (each) => each.path });
  set(line.append("path"), { "stroke-width": (each) => each.stroke, d: (each) => each.path });
  line.append("polygon").attr("points", (each) => each.arrow);
  const box = set(groups(boxes, (each) => `box ${each.kind}`), { tabindex: 0, role: "button", "aria-label": about });
  box.each(function ({ x, y, width, height, stroke, label, inputs }) {
    const add = (tag, attributes) => set(d3.select(this).append(tag), attributes);
    add("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 3, "stroke-width": stroke });
    add("text", { x, y: y - (inputs.length ? 3 : 0) }).text(label);
    for (const [letter, at] of inputs) add("text", { class: "input", x: at, y: y + height / 2 - 4.5 }).text(letter);
    this.addEventListener("focus", () => bringIntoView(d3.select(this).datum()));
  });
  box.on("keydown", (each) => {
    const { key, altKey } = d3.event, isChosen = key === "Enter" || key === " ";
    if (altKey || !(isChosen || key in ARROWS)) return;
    d3.event.preventDefault();
    if (isChosen) select(each.name, true);
    else boxOf(towards(boxes, each, ARROWS[key]).name).node().focus();
  });
  scene.selectAll(".box, .line").filter(({ name }) => name).attr("data-name", ({ name }) => name)
    .on("click", ({ name }) => select(name))
    .on("pointerenter", function (each) { if (d3.event.pointerType === "mouse") showTip(this, about(each)); })
    .on("pointerleave", () => showTip(null));
  fit(LEGIBLE);
}

// Makes the controls, the drawing and the panel match the state.
function show() {
  const graph = graphs[state.graph], size = sizeIn(graph), drawing = graph.drawings[size];
  const lit = [state.part, ...state.pins], isLit = ({ name, ends }) => [name, ...ends].some((x) => x && lit.includes(x));
  if (drawing !== drawn) {
    draw(graph, (drawn = drawing));
    d3.select("#names").text("").selectAll("option").data([...graph.nodes.keys()]).enter().append("option").text(String);
  }
  byId("graph").selectedIndex = state.graph;
  Object.assign(byId("size"), { max: graph.drawings.length - 1, value: size, disabled: graph.drawings.length < 2 });
  byId("count").value = byId("size").ariaValueText = drawing.title;
  byId("about").textContent = [graph.about, ...drawing.notes.map((note) => `${note}.`)].join(" ");
  svg.classed("dimmed", drawing.lines.some(isLit)).selectAll(".line").classed("lit", isLit);
  svg.selectAll(".box").classed("selected", ({ name }) => name === state.part)
    .classed("pinned", ({ name }) => state.pins.includes(name));
  const pins = d3.select("#pins").text(state.pins.length ? "Pinned: " : "");
  state.pins.forEach((name) => addLink(pins, name).attr("type", "button"));
  boxOf(state.part).each(bringIntoView);
  showPanel(graph, state.part);
}

// Selects the part with the typed name, or else the largest whose name or notes hold the text.
function search() {
  const field = byId("search"), typed = field.value.trim(), graph = graphs[state.graph];
  const bySize = [...graph.nodes].sort((a, b) => Math.abs(b[1]) - Math.abs(a[1])).map(([name]) => name);
  const fits = (name) => `${name} ${graph.notes[name] ?? ""}`.toLowerCase().includes(typed.toLowerCase());
  const found = graphs.some((each) => has(each, typed)) ? typed
    : bySize.find((name) => wholeName(name) === typed) ?? bySize.find(fits);
  field.setCustomValidity(found ? "" : "No part on this page matches.");
  if (typed && field.reportValidity()) select(found, false, true);
}

if (graphs.length) {
  d3.select("#graph").property("hidden", graphs.length < 2)
    .selectAll("option").data(graphs).enter().append("option").text((graph) => graph.title);
  svg.call(zoom).on("dblclick.zoom", null);
  byId("graph").onchange = ({ target }) => change({ graph: target.selectedIndex, part: "" });
  byId("size").oninput = ({ target }) => change({ size: target.valueAsNumber }, "replaceState");
  Object.assign(byId("search"), { onchange: search, oninput: ({ target }) => target.setCustomValidity("") });
  byId("controls").onsubmit = (event) => { event.preventDefault(); search(); };
  byId("zoom-in").onclick = () => svg.call(zoom.scaleBy, 1.4);
  byId("zoom-out").onclick = () => svg.call(zoom.scaleBy, 1 / 1.4);
  byId("fit").onclick = () => fit(0);
  addEventListener("keydown", ({ key }) => key === "Escape" && state.part && deselect());
  for (const event of ["popstate", "pageshow"]) addEventListener(event, readAddress);
  for (const cell of document.querySelectorAll(".sortable td")) {
    const name = cell.textContent;
    if (graphs.some((graph) => has(graph, name))) addLink(d3.select(cell).text(""), name);
  }
  readAddress();
}
