// Gives the values of charts on hover, tap and focus, and sorts tables.
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const REACH = 24; // The pointer finds a mark from this many pixels away.
const tip = document.getElementById("tip");
let tipAnchor = null;

function showTip(anchor, text = tip.textContent) {
  tipAnchor = anchor;
  Object.assign(tip, { hidden: !anchor?.isConnected, textContent: text });
  if (tip.hidden) return;
  const { left, top, bottom } = anchor.getBoundingClientRect(), { offsetWidth, offsetHeight } = tip;
  tip.style.left = `${Math.max(0, Math.min(left, innerWidth - offsetWidth - 20))}px`;
  tip.style.top = `${top > offsetHeight + 8 ? top - offsetHeight - 8 : bottom + 8}px`;
}
addEventListener("scroll", () => showTip(tipAnchor), true);

// The item that an arrow key leads to. Each has an x and a y, and a step sideways counts more.
function towards(items, from, [right, down]) {
  const ahead = ({ x, y }) => (x - from.x) * right + (y - from.y) * down;
  const cost = (to) => ahead(to) + 20 * Math.abs((to.x - from.x) * down + (to.y - from.y) * right);
  const candidates = items.filter((item) => ahead(item) > 1e-6);
  return candidates[d3.scan(candidates, (a, b) => cost(a) - cost(b))] ?? from;
}

// The marks of what `values.py` read. Their places and sizes are shares of the chart's.
function marksOf({ grids, marks = [] }) {
  const mark = ([x0, y0], [x1, y1], part, text) => (
    { x: (x0 + x1) / 2, y: (y0 + y1) / 2, width: Math.abs(x1 - x0), height: Math.abs(y1 - y0), part, text });
  const cells = grids.flatMap(({ title, corners: [[x0, y0], [x1, y1]], rows, columns, values, names }) => {
    const corner = (i, j) => [x0 + (j * (x1 - x0)) / columns.length, y0 + (i * (y1 - y0)) / rows.length];
    return values.flatMap((row, i) => row.flatMap((value, j) => {
      const where = names ? [names[i][j]] : [rows[i], columns[j]];
      const text = [title, ...where, `Value: ${value}`].filter(Boolean).join("\n");
      return value === null ? [] : { ...mark(corner(i, j), corner(i + 1, j + 1), names?.[i][j], text), row: i };
    }));
  });
  return [...cells, ...marks.map((each) => mark(...each))];
}

// Moves a cursor over the marks of `readings()`. A click, a tap or Enter calls `pick` with one.
function explore(frame, readings, pick) {
  const cursor = d3.select(frame).append("div").attr("class", "cursor").property("hidden", true).node();
  let marks, current;
  const all = () => (marks ??= marksOf(readings()));
  function move(mark) {
    cursor.hidden = !mark;
    if (!mark) return tipAnchor === cursor && showTip(null);
    const [left, top, width, height] = [mark.x, mark.y, mark.width, mark.height].map((x) => `${100 * x}%`);
    Object.assign(cursor.style, { left, top, width, height });
    showTip(cursor, (current = mark).text);
  }
  function point({ clientX, clientY }) {
    const box = frame.getBoundingClientRect();
    const gaps = all().map(({ x, y, width, height }) => Math.hypot(
      Math.max(0, Math.abs(clientX - box.x - x * box.width) - (width * box.width) / 2),
      Math.max(0, Math.abs(clientY - box.y - y * box.height) - (height * box.height) / 2)));
    move(d3.min(gaps) < REACH ? marks[d3.scan(gaps)] : null);
  }
  frame.onpointermove = point;
  frame.onclick = (event) => { point(event); if (!cursor.hidden) pick(current); };
  frame.onpointerleave = (event) => event.pointerType === "mouse" && move(null);
  frame.onfocus = () => move(current ?? all()[0]);
  frame.onblur = () => move(null);
  frame.onkeydown = (event) => {
    if (!current || event.altKey || !(event.key in ARROWS || event.key === "Enter")) return;
    event.preventDefault();
    if (event.key === "Enter") return pick(current);
    move(towards(all(), current, ARROWS[event.key]));
    cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
  };
}

for (const frame of document.querySelectorAll(".chart > div")) {
  explore(frame, () => JSON.parse(frame.querySelector("script").textContent), (mark) => select(mark.part));
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.onclick = () => {
    const body = heading.closest("table").tBodies[0], sign = heading.ariaSort === "ascending" ? -1 : 1;
    const text = (row) => row.cells[heading.cellIndex].textContent;
    const number = (row) => parseFloat(text(row).replaceAll(",", ""));
    const byNumber = (a, b) => isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b));
    const byText = (a, b) => sign * text(a).localeCompare(text(b), "en", { numeric: true });
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    body.append(...[...body.rows].sort(heading.matches(".number") ? byNumber : byText));
  };
}
