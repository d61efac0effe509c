// The panel: the selected part's score, its edges and what it does. All text is set as text.
const panel = d3.select("#panel");
const MOST_RANKED = 20;
const visible = (token) => JSON.stringify(token).slice(1, -1).replace(/\\(["\\])/g, "$1");
const withoutInput = (name) => name.replace(/<[kv]>/, ""); // A head's keys belong to the head.
const wholeName = (name) => withoutInput(name).split("@")[0];

function scoreText(graph, score) {
  const sign = score > 0 && graph.helpful ? "+" : "";
  return score == null ? "" : sign + (Number.isInteger(score) ? score : score.toPrecision(3));
}

function addLink(parent, name, text = name) {
  return parent.append("button").attr("class", "link").text(text).on("click", () => select(name, true));
}

// Each row has a node's `name`, a `detail` and a `score`. The score opens any `edge`.
function addList(graph, title, rows) {
  if (!rows.length) return;
  panel.append("h4").text(title);
  const table = panel.append("table");
  for (const { name, detail, score, edge } of rows) {
    const row = table.append("tr"), tone = score * graph.helpful < 0 ? "harms" : "helps";
    addLink(row.append("td"), name);
    row.append("td").text(detail);
    const cell = row.append("td").attr("class", "number"), text = scoreText(graph, score);
    (edge && text ? addLink(cell, edge, text) : cell.text(text)).classed(tone, true);
  }
}

function addEdges(graph, name) {
  for (const [way, near, far] of [["in", "target", "source"], ["out", "source", "target"]]) {
    const own = [...graph.edges.values()].filter((edge) => [edge[near], withoutInput(edge[near])].includes(name));
    addList(graph, `Strongest edges ${way}`, own.slice(0, MOST_LISTED).map((edge) => {
      const input = edge.name.match(/<([qkv])>/)?.[1], detail = { q: "query", k: "key", v: "value" }[input];
      return { name: edge[far], detail: detail ?? graph.tokens[edge[far]], score: edge.score, edge: edge.name };
    }));
  }
}

// The tokens, each over its value and shaded by it.
function addTokens(parent, tokens, values, reach) {
  const chips = parent.append("div").selectAll("span").data(values).enter().append("span").attr("class", "token");
  const shade = (x) => `var(${x < 0 ? "--harms" : "--helps"}) ${(65 * Math.abs(x)) / reach}%`;
  chips.text((_, i) => visible(tokens[i])).style("background", (x) => `color-mix(in srgb, ${shade(x)}, transparent)`);
  chips.append("small").text((x) => x?.toFixed(Math.abs(x) < 100 ? 2 : 0));
}

// Each prompt's pattern, over the row of one query. Queries are counted from the prompts' ends.
function addAttention(prompts, head) {
  panel.append("h4").text("Attention");
  const menu = panel.append("label").text("From the token ").append("select"), { tokens } = prompts[0];
  menu.selectAll("option").data(tokens).enter().append("option").text(visible);
  const pair = panel.append("div").attr("class", "pair attention");
  const rows = prompts.map(({ title, tokens, attention }) => {
    const column = pair.append("div"), size = tokens.length, pattern = attention[head];
    column.append("p").text(title);
    const frame = column.append("div").attr("role", "application").attr("tabindex", 0);
    const svg = frame.attr("aria-label", `${title}: the pattern`).append("svg").attr("viewBox", [0, 0, size, size]);
    const addCell = (x, y, opacity) => opacity && set(svg.append("rect"), { x, y, width: 1, height: 1, opacity });
    pattern.forEach((row, y) => row.forEach((weight, x) => addCell(x, y, weight)));
    const [rows, columns] = ["From", "To"].map((word) => tokens.map((token) => `${word} “${visible(token)}”`));
    const grids = [{ corners: [[0, 0], [1, 1]], rows, columns, values: pattern }];
    explore(frame.node(), () => ({ grids }), (mark) => showQuery(size - mark.row));
    const strip = column.append("div");
    return (fromEnd) => addTokens(strip.text(""), tokens, pattern.at(-fromEnd) ?? [], 1);
  });
  function showQuery(fromEnd) {
    menu.property("selectedIndex", tokens.length - fromEnd);
    rows.forEach((show) => show(fromEnd));
  }
  menu.on("change", () => showQuery(tokens.length - menu.property("selectedIndex")));
  showQuery(1);
}

function addActivity(graph, name) {
  const attending = graph.activity.filter(({ attention }) => attention?.[name]);
  const firing = graph.activity.filter(({ activations }) => activations?.[name]);
  const reach = d3.max(firing.flatMap(({ activations }) => activations[name]), Math.abs) || 1;
  if (attending.length) addAttention(attending, name);
  for (const { title, tokens, activations } of firing) {
    panel.append("h4").text(`Activation: ${title.toLowerCase()}`);
    addTokens(panel, tokens, activations[name], reach);
  }
  if (!graph.examples[name]) return;
  panel.append("h4").text("Top examples, each ending where it fires");
  const rows = panel.append("table").selectAll("tr").data(graph.examples[name]).enter().append("tr");
  rows.append("td").attr("dir", "auto").text(([, context]) => visible(context));
  rows.append("td").attr("class", "number").text(([activation]) => activation.toPrecision(3));
}

function showPanel(graph, name) {
  const header = panel.text("").classed("empty", !name).property("scrollTop", 0).append("header");
  header.append("h3").attr("tabindex", -1).text(name || "Select a part");
  if (!name) {
    const ranked = [...graph.nodes].filter(([, score]) => score).sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
    const rows = ranked.slice(0, MOST_RANKED).map(([name, score]) => ({ name, score, detail: graph.tokens[name] }));
    return addList(graph, `${graph.unit}: the largest`, rows);
  }
  header.append("button").attr("id", "pin").text(state.pins.includes(name) ? "Unpin" : "Pin").on("click", () => pin(name));
  header.append("button").text("Close").on("click", deselect);
  const edge = graph.edges.get(name), score = edge ? edge.score : graph.nodes.get(name);
  const effect = { 1: ", which helps", "-1": ", which works against the answer" }[Math.sign(score * graph.helpful)];
  const said = score == null ? "" : `${edge ? graph.edge_unit : graph.unit}: ${scoreText(graph, score)}${effect ?? ""}.`;
  panel.append("p").attr("id", "score").text([said, graph.notes[name]].filter(Boolean).join("\n"));
  if (!sizesWith(graph, name).includes(sizeIn(graph))) panel.append("p").text("It is not in this drawing.");
  const end = (name) => ({ name, score: graph.nodes.get(name) });
  if (edge) return addList(graph, "Its ends", [end(edge.source), end(edge.target)]);
  addActivity(graph, wholeName(name));
  addEdges(graph, name);
}
