// Draws the largest parts of `diagram.layout`, as many as the slider asks for.
(() => {
  const find = (id) => document.getElementById(`diagram-${id}`);
  const { level, first, parts, nodes } = JSON.parse(find("data").textContent);
  const [svg, slider, details] = ["svg", "slider", "details"].map(find);
  const COLUMN = 88, ROW = 56, WIDTH = 66, HEIGHT = 22;
  const reach = Math.max(...parts.map((part) => Math.abs(part.score))) || 1;
  const signed = (x) => (x > 0 ? "+" : "") + x.toPrecision(3);
  const look = (part) => ({
    stroke: part.colour,
    "stroke-width": 0.6 + 5.4 * Math.sqrt(Math.abs(part.score) / reach),
  });
  const describe = (part) =>
    `${part.name}\nscore ${signed(part.score)}, rank ${parts.indexOf(part) + 1}` +
    (part.range ? `\n80% of examples: ${part.range.map(signed).join(" to ")}` : "");

  function add(parent, tag, attributes) {
    const element = parent.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  }

  function explain(element, text, lit) {
    const show = (on) => {
      details.hidden = !on;
      svg.classList.toggle("dimmed", on);
      lit.forEach((each) => each.classList.toggle("lit", on));
    };
    element.onpointermove = (event) => {
      details.textContent = text;
      show(true);
      details.style.left = `${Math.min(event.clientX + 14, innerWidth - details.offsetWidth - 20)}px`;
      details.style.top = `${Math.min(event.clientY + 14, innerHeight - details.offsetHeight)}px`;
    };
    element.onpointerleave = () => show(false);
  }

  function draw() {
    const shown = parts.slice(0, slider.valueAsNumber);
    const names = [...new Set(shown.flatMap((part) => part.ends))];
    const rows = [...new Set(names.map((name) => nodes[name].row))].sort((a, b) => b - a);
    const columns = names.map((name) => nodes[name].x), left = Math.min(...columns) - 0.6;
    const at = (name) => [(nodes[name].x - left) * COLUMN, (rows.indexOf(nodes[name].row) + 0.5) * ROW];
    const width = (Math.max(...columns) + 0.6 - left) * COLUMN;
    svg.replaceChildren();
    svg.setAttribute("viewBox", `0 0 ${width} ${rows.length * ROW}`);
    svg.setAttribute("width", width);
    find("count").textContent = `${shown.length} ${level}${shown.length === 1 ? "" : "s"}`;

    const paths = new Map();
    for (const part of shown.filter((each) => each.ends.length === 2).reverse()) {
      const [x1, y1] = at(part.ends[0]), [x, y2] = at(part.ends[1]);
      const x2 = x + part.bend * COLUMN, middle = (y1 + y2) / 2;
      const d = `M${x1},${y1} C${x1},${middle} ${x2},${middle} ${x2},${y2}`;
      paths.set(part, add(svg, "path", { d, ...look(part) }));
      explain(paths.get(part), describe(part), [paths.get(part)]);
    }
    for (const name of names) {
      const own = shown.filter((part) => part.ends.includes(name));
      const group = add(svg, "g", { transform: `translate(${at(name)})` });
      const box = { x: -WIDTH / 2, y: -HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: 6 };
      add(group, "rect", { ...box, ...(paths.size ? { stroke: "#888" } : look(own[0])) });
      add(group, "text", {}).textContent = name;
      const lines = own.slice(0, 8).map((part) => `${signed(part.score)}  ${part.name}`);
      const summary = [`${name}: ${own.length} of the edges shown`, ...lines].join("\n");
      explain(group, paths.size ? summary : describe(own[0]), own.flatMap((p) => paths.get(p) ?? []));
    }
  }

  Object.assign(slider, { max: parts.length, value: first, oninput: draw });
  draw();
})();
