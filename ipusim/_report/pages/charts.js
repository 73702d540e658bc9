// Charts as SVG. A plotting library would take longer to load than all the rest of a page.
//
// An axis has a title, a range, and perhaps `log` or its own `ticks`. A series has a `name`, a
// `colour`, points in `x` and `y`, and a `kind` from `MARKS`. Dots may have `labels` and `hints`.
function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function ticksOf({ range: [low, high], log, ticks }, most) {
  const room = (all) => all.filter((_, n) => n % Math.ceil(all.length / most) === 0);
  if (ticks) return room(ticks);
  const rounds = (from) => [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(from)));
  let values = [];
  if (log && high > 5 * low) {
    for (let decade = low; decade < 10 * high; decade *= 10) values.push(...rounds(decade).slice(0, 3));
  } else {
    const step = rounds((high - low) / most).find((n) => n >= (high - low) / most);
    for (let n = Math.ceil(low / step); n * step <= high; n++) values.push(n * step);
  }
  values = values.filter((value) => low <= value && value <= high);
  return room(values).map((value) => [value, value.toLocaleString("en-US", { maximumSignificantDigits: 6 })]);
}

function scaleOf({ range, log }, from, to) {
  const [low, high] = log ? range.map(Math.log) : range;
  return (value) => +(from + ((log ? Math.log(value) : value) - low) / (high - low) * (to - from)).toFixed(1);
}

const MARKS = {
  line: (points, { colour }) => [svg("path", { d: `M${points.join("L")}`, stroke: colour, fill: "none" })],
  limit: (points, { colour }) => [svg("path", { d: `M${points.join("L")}`, stroke: colour, "stroke-dasharray": "7 4", "stroke-width": 1.5 })],
  // Each value holds until the next, and the last to the edge.
  area: (points, { colour }, { right, bottom }) => [svg("path", {
    d: `M${points[0][0]},${bottom}${points.map(([x, y]) => `H${x}V${y}`).join("")}H${right}V${bottom}Z`,
    fill: colour,
  })],
  // From each even point to the next.
  spans: (points, { colour, thickness }) => [svg("path", {
    d: points.map((point, n) => (n % 2 ? "L" : "M") + point).join(""), stroke: colour, "stroke-width": thickness,
  })],
  dots: (points, { colour, labels, hints }) => points.flatMap(([cx, cy], n) => [
    svg("circle", { cx, cy, r: 5, fill: colour }, svg("title", {}, hints[n])),
    ...(labels ? [svg("text", { x: cx, y: cy - 9, "text-anchor": "middle" }, labels[n])] : []),
  ]),
};

// `pick` is called with the x of a click. `cursor` is an x to mark.
function draw(host, chart) {
  const { x, y, series, height, cursor, pick } = chart;
  const width = Math.max(240, host.clientWidth);
  const frame = { left: 68, right: width - 26, top: 8, bottom: height - 38 };
  const [across, up] = [scaleOf(x, frame.left, frame.right), scaleOf(y, frame.bottom, frame.top)];
  const text = (label, at, anchor = "middle") => svg("text", { ...at, "text-anchor": anchor }, label);
  const rule = (d, stroke = "#e4e7eb") => svg("path", { d, stroke });
  const picture = svg("svg", { width, height, role: "img", "aria-label": `${y.title} against ${x.title}` },
    ...ticksOf(x, Math.max(2, Math.floor(width / 110))).flatMap(([value, label]) => [
      rule(`M${across(value)},${frame.top}V${frame.bottom}`), text(label, { x: across(value), y: frame.bottom + 15 })]),
    ...ticksOf(y, y.ticks?.length ?? 6).flatMap(([value, label]) => [
      rule(`M${frame.left},${up(value)}H${frame.right}`), text(label, { x: frame.left - 6, y: up(value) + 4 }, "end")]),
    ...series.filter((each) => each.x.length).map((each) => svg("g", { class: "series" }, svg("title", {}, each.name),
      ...MARKS[each.kind](each.x.map((value, n) => [across(value), up(each.y[n])]), each, frame))),
    ...(cursor === undefined ? [] : [rule(`M${across(cursor)},${frame.top}V${frame.bottom}`, "#1f2933")]),
    text(x.title, { x: (frame.left + frame.right) / 2, y: height - 4 }),
    text(y.title, { transform: `translate(11,${(frame.top + frame.bottom) / 2}) rotate(-90)` }));
  if (pick) {
    picture.style.cursor = "crosshair";
    picture.onclick = ({ clientX }) => {
      const share = (clientX - picture.getBoundingClientRect().left - frame.left) / (frame.right - frame.left);
      pick(x.range[0] + share * (x.range[1] - x.range[0]));
    };
  }
  const legend = series.map(({ name, colour }) => element("span", "", swatch(colour), name));
  host.replaceChildren(element("div", "legend", ...legend), picture);
  host.chart = chart;
  host.classList.add("chart");
}

for (const [id, chart] of Object.entries(data.charts)) draw(byId(id), chart);
addEventListener("resize", () => document.querySelectorAll(".chart").forEach((host) => draw(host, host.chart)));
