// Draws one of the drawings of `diagram.py`, as the slider chooses.
(() => {
  const find = (id) => document.getElementById(`diagram-${id}`);
  const { drawings, first } = JSON.parse(find("data").textContent);
  const [svg, slider, details] = ["svg", "slider", "details"].map(find);
  const PIXELS_A_POINT = 1.5;
  const upright = (points) => points.map(([x, y]) => `${x},${-y}`);

  function add(parent, tag, attributes) {
    const element = parent.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  }

  function explain(element, text, lit) {
    const show = (on) => {
      details.hidden = !on;
      svg.classList.toggle("dimmed", on && lit.length > 0);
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
    const { bounds: [left, bottom, right, top], boxes, lines, title } = drawings[slider.valueAsNumber];
    svg.replaceChildren();
    svg.setAttribute("viewBox", `${left} ${-top} ${right - left} ${top - bottom}`);
    svg.setAttribute("width", (right - left) * PIXELS_A_POINT);
    find("count").textContent = title;

    const drawn = new Map();
    for (const line of lines) {
      const group = add(svg, "g", { class: line.about ? "line part" : "line" });
      const [start, ...rest] = upright(line.curve), d = `M${start} C${rest.join(" ")}`;
      add(group, "path", { d, stroke: line.colour, "stroke-width": line.stroke });
      add(group, "polygon", { points: upright(line.arrow).join(" "), fill: line.colour });
      if (line.about) explain(group, line.about, [drawn.set(line, group).get(line)]);
    }
    for (const { name, x, y, width, height, colour, stroke, labels, about } of boxes) {
      const group = add(svg, "g", { class: about ? "box part" : "box" });
      const frame = { x: x - width / 2, y: -y - height / 2, width, height, rx: 3 };
      add(group, "rect", { ...frame, stroke: colour, "stroke-width": stroke });
      add(group, "text", { x, y: -y - (labels.length ? 3 : 0) }).textContent = name;
      for (const [label, at] of labels) {
        add(group, "text", { x: at, y: -y + height / 2 - 4.5, class: "input" }).textContent = label;
      }
      const own = [...drawn.keys()].filter((line) => line.ends.includes(name));
      own.sort((a, b) => Math.abs(b.score) - Math.abs(a.score));
      const listed = own.slice(0, 8).map((line) => line.about.split("\n", 2).join("  "));
      const summary = [`${name} has ${own.length} of the edges shown`, ...listed].join("\n");
      if (about || own.length) explain(group, about ?? summary, own.map((line) => drawn.get(line)));
    }
  }

  Object.assign(slider, { max: drawings.length - 1, value: first, oninput: draw });
  draw();
})();
