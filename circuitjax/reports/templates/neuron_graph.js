// Draws the graphs of `neuron_graph.layout` by token and layer. All text is set as text.
(() => {
  const find = (id) => document.getElementById(`graph-${id}`);
  const { graphs, helps, harms } = JSON.parse(find("data").textContent);
  const [choice, slider, svg, details] = ["choice", "slider", "svg", "details"].map(find);
  const STEP = 15, ACROSS = 12, GAP = 14, LEFT = 48, LABELS = 110, FIRST_EDGES = 80;
  const signed = (x) => (x > 0 ? "+" : "") + x.toPrecision(3);
  const colour = (x) => (x > 0 ? helps : harms);
  const quoted = (text) => JSON.stringify(text);
  const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
  let graph, places, marks, edges, chosen;

  function add(parent, tag, attributes = {}, text = "") {
    const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return element;
  }

  // A cell holds the nodes of one layer and token, in lines of at most ACROSS.
  function arrange() {
    const cells = new Map(), widths = new Map(), heights = new Map();
    for (const node of graph.nodes) {
      const key = `${node.layer},${node.position}`;
      cells.set(key, [...(cells.get(key) ?? []), node]);
      const count = cells.get(key).length, grow = (map, at, size) => map.set(at, Math.max(map.get(at) ?? 0, size));
      grow(widths, node.position, Math.min(count, ACROSS) * STEP + (count > 1 ? GAP : 3));
      grow(heights, node.layer, Math.ceil(count / ACROSS) * STEP + GAP / 2);
    }
    const columns = new Map(), rows = new Map();
    let x = LEFT, y = 0;
    for (const position of [...widths.keys()].sort((a, b) => a - b)) {
      if (position > 0 && !widths.has(position - 1)) x += GAP / 2; // Tokens are left out here.
      columns.set(position, x + widths.get(position) / 2);
      x += widths.get(position);
    }
    const room = Math.max(STEP, 420 / (graph.layers + 2));
    for (let layer = graph.layers; layer >= -1; layer--) {
      const height = Math.max(heights.get(layer) ?? 0, room);
      rows.set(layer, [y, height]);
      y += height;
    }
    places = new Map();
    for (const cell of cells.values()) {
      cell.sort((a, b) => b.attribution - a.attribution).forEach((node, rank) => {
        const [top, height] = rows.get(node.layer), line = Math.floor(rank / ACROSS);
        const across = Math.min(cell.length - line * ACROSS, ACROSS), lines = Math.ceil(cell.length / ACROSS);
        places.set(node, [
          columns.get(node.position) + ((rank % ACROSS) - (across - 1) / 2) * STEP,
          top + height / 2 + (line - (lines - 1) / 2) * STEP,
        ]);
      });
    }
    return { columns, rows, right: x, bottom: y };
  }

  function draw() {
    graph = graphs[choice.selectedIndex];
    find("about").textContent = graph.about;
    svg.replaceChildren();
    const { columns, rows, right, bottom } = arrange();
    svg.setAttribute("width", right + 70);
    svg.setAttribute("height", bottom + LABELS);
    const frame = find("frame"), isWide = frame.scrollWidth > frame.clientWidth;
    frame.scrollLeft = frame.scrollWidth; // Most neurons are at the last token.
    for (const [layer, [y, height]] of rows) {
      if (layer % 2 === 0) add(svg, "rect", { x: LEFT, y, width: right - LEFT, height, fill: "#f5f5f5" });
      const label = layer < 0 ? "input" : layer === graph.layers ? "logit" : `m${layer}`;
      add(svg, "text", { x: LEFT - 6, y: y + height / 2, "text-anchor": "end" }, label);
      if (isWide && layer < graph.layers) add(svg, "text", { x: right + 6, y: y + height / 2 }, label);
    }
    for (const [position, x] of columns) {
      const token = graph.nodes.find((node) => node.position === position).token ?? "";
      const label = position < 0 ? "bias, rest" : `${position} ${shortened(quoted(token), 16)}`;
      add(svg, "text", { transform: `translate(${x},${bottom + 4}) rotate(55)` }, label);
    }
    edges = add(svg, "g");
    const neurons = graph.nodes.filter((node) => "activation" in node);
    const reach = Math.max(...neurons.map((node) => Math.abs(node.attribution))) || 1;
    marks = new Map();
    for (const node of graph.nodes) {
      const [x, y] = places.get(node), isNeuron = "activation" in node;
      const shape = isNeuron
        ? { cx: x, cy: y, r: 3.5 + 4.5 * Math.sqrt(Math.abs(node.attribution) / reach) }
        : { x: x - 6, y: y - 6, width: 12, height: 12 };
      const fill = node.position < 0 ? "#888" : colour(node.attribution);
      const about = { class: "node", tabindex: 0, role: "button", "data-name": node.name, fill };
      const mark = add(svg, isNeuron ? "circle" : "rect", { ...shape, ...about });
      add(mark, "title", {}, `${node.name}: ${signed(node.attribution)}`);
      mark.onclick = () => choose(node === chosen ? null : node);
      mark.onkeydown = (event) => event.key === "Enter" && choose(node);
      marks.set(node, mark);
    }
    const logit = graph.nodes.at(-1), [x, y] = places.get(logit);
    add(svg, "text", { x: x + 12, y }, shortened(quoted(logit.token), 20));
    Object.assign(slider, { max: graph.edges.length, value: FIRST_EDGES });
    choose(null);
  }

  // The slider sets how many edges are drawn. A chosen node's listed ones are drawn on top.
  function drawEdges() {
    const line = (from, to, weight, size, kind) => {
      const [x1, y1] = places.get(from), [x2, y2] = places.get(to), middle = (y1 + y2) / 2;
      const d = `M${x1},${y1} C${x1},${middle} ${x2},${middle} ${x2},${y2}`;
      add(edges, "path", { d, class: kind, stroke: colour(weight), "stroke-width": 0.4 + 2.6 * size });
    };
    edges.replaceChildren();
    for (const [source, target, weight, size] of graph.edges.slice(0, slider.valueAsNumber)) {
      line(graph.nodes[source], graph.nodes[target], weight, size, "edge");
    }
    for (const links of chosen ? [chosen.inputs, chosen.outputs] : []) {
      for (const [name, weight] of links) {
        const other = graph.nodes.find((node) => node.name === name);
        if (other) line(other, chosen, weight, Math.abs(weight / links[0][1]), "lit");
      }
    }
    find("count").textContent = `The ${slider.value} most influential edges`;
  }

  function choose(node) {
    chosen = node;
    marks.forEach((mark, each) => mark.classList.toggle("chosen", each === node));
    svg.classList.toggle("dimmed", Boolean(node));
    drawEdges();
    const shown = node ?? graph.nodes.at(-1);
    details.replaceChildren();
    add(details, "h3", {}, shown.name);
    add(details, "p", {}, shown.about);
    for (const [key, title] of [["promotes", "Promotes"], ["suppresses", "Suppresses"]]) {
      if (!shown[key]) continue;
      add(details, "h4", {}, title);
      add(details, "p", { class: key }, shown[key].map(quoted).join("  "));
    }
    for (const [key, title] of [["inputs", "Inputs, by weight"], ["outputs", "Outputs, by weight"]]) {
      if (!shown[key].length) continue;
      add(details, "h4", {}, title);
      const table = add(details, "table", { class: key });
      for (const [name, weight] of shown[key]) {
        const row = add(table, "tr"), other = graph.nodes.find((each) => each.name === name);
        const label = add(add(row, "td"), other ? "button" : "span", {}, name);
        if (other) label.onclick = () => choose(other);
        add(row, "td", {}, other?.promotes ? `↑ ${quoted(other.promotes[0])}` : other?.token ? quoted(other.token) : "");
        add(row, "td", { class: "number" }, signed(weight));
      }
    }
  }

  graphs.forEach((each) => add(choice, "option", {}, each.title));
  Object.assign(choice, { onchange: draw, hidden: graphs.length < 2 });
  slider.oninput = drawEdges;
  draw();
})();
