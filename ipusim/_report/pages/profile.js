// The parts of the profile that the reader explores.

// A table comes as columns, and each text as a position in `data.texts`.
function rowsOf({ numbers, texts }) {
  return Object.values(numbers)[0].map((_, n) => Object.fromEntries([
    ...Object.entries(numbers).map(([key, column]) => [key, column[n]]),
    ...Object.entries(texts).map(([key, column]) => [key, data.texts[column[n]]]),
  ]));
}

const steps = rowsOf(data.steps);
const ops = rowsOf(data.ops);
const kib = (n) => n / 1024;
const colourOf = (purpose) => data.colours[purpose] ?? data.colours[""];
const pathOf = (module) => module.split("/").filter(Boolean);
const asLabel = (text) => element("span", "", text).innerHTML; // plotly reads HTML in labels
const line = (name, x, y, style, more) => ({ type: "scatter", mode: "lines", name, x, y, line: style, ...more });
const limitLine = (end) => line("tile memory", [0, end], [data.limit, data.limit].map(kib),
  { color: "#c62828", dash: "dash", width: 1.5 }, { hoverinfo: "skip" });

function swatch(purpose) {
  const made = element("span", "swatch");
  made.style.background = colourOf(purpose);
  return [made, purpose];
}

const showLive = sortableTable(byId("live"), [
  { title: "Tensor", key: "name", kind: "text" },
  { title: "Type", key: "type", kind: "word" },
  { title: "Purpose", key: "purpose", kind: "word", show: swatch },
  { title: "On this tile", key: "tile_bytes", kind: "number", show: bytes },
  { title: "On all tiles", key: "bytes", kind: "number", show: (n) => (n ? bytes(n) : "") },
  { title: "Source", key: "source", kind: "text" },
], "tensors", "tile_bytes", 10);

// As `Report.live_at` does.
function liveAt(ipu, step) {
  const live = ipu.lifetimes.filter((x) => x.first <= step && step <= x.last).map((x) => ipu.tensors[x.tensor]);
  live.push(...ipu.overheads);
  const total = step === ipu.peak_step ? ipu.peak : steps[step].live_bytes;
  const rest = total - live.reduce((sum, x) => sum + x.tile_bytes, 0);
  if (rest > 0) {
    const name = ipu.lifetimes.length ? `working memory of ${steps[step].kind}` : ipu.rest;
    live.push({ name, type: "", purpose: ipu.rest, module: "", source: steps[step].source, tile_bytes: rest, bytes: 0 });
  }
  return [live, total];
}

function showStep(ipu, step) {
  const [live, total] = liveAt(ipu, step);
  const op = steps[step] ? `, ${steps[step].kind}${steps[step].source && ` at ${steps[step].source}`}` : "";
  const when = step === ipu.peak_step ? "the peak, step" : "step";
  byId("moment").textContent = `Tile ${ipu.tile} of IPU ${ipu.index} holds ${bytes(total)} at ${when} ${step}${op}`;
  byId("step").value = step;
  showLive(live);
  showTree(byId("memory_tree"), live.map((x) => [[...pathOf(x.module || `(${x.purpose})`), x.name], x.tile_bytes]), bytes);

  const sums = new Map();
  for (const x of live) sums.set(x.purpose, (sums.get(x.purpose) ?? 0) + x.tile_bytes);
  const row = ([purpose, n]) => element("div", "row", element("span", "", ...swatch(purpose)),
    meter(n / total, `${bytes(n)} (${percent(n / total)})`, `${colourOf(purpose)}66`));
  byId("purposes").replaceChildren(element("div", "tree", ...[...sums].sort((a, b) => b[1] - a[1]).map(row)));
}

const cursor = (step) => [{ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { width: 1.5 } }];

// One band for each purpose, over the steps of this IPU.
function drawLiveness(ipu) {
  const changes = new Map();
  const add = ({ purpose, tile_bytes }, first, last) => {
    if (!changes.has(purpose)) changes.set(purpose, new Float64Array(steps.length + 1));
    changes.get(purpose)[first] += tile_bytes;
    changes.get(purpose)[last + 1] -= tile_bytes;
  };
  for (const x of ipu.overheads) add(x, 0, steps.length - 1);
  for (const x of ipu.lifetimes) add(ipu.tensors[x.tensor], x.first, x.last);
  add({ purpose: ipu.rest, tile_bytes: 0 }, 0, 0);
  for (const band of changes.values()) for (let n = 1; n < band.length; n++) band[n] += band[n - 1];
  const totalAt = (n) => (n === ipu.peak_step ? ipu.peak : steps[n].live_bytes);
  const x = thinned(ipu.steps, totalAt, ipu.peak_step);
  for (const n of x) changes.get(ipu.rest)[n] += totalAt(n) - [...changes.values()].reduce((sum, band) => sum + band[n], 0);

  const order = Object.keys(data.colours);
  const bands = [...changes].filter(([, band]) => x.some((n) => band[n] > 0))
    .sort((a, b) => order.indexOf(a[0]) - order.indexOf(b[0]))
    .map(([purpose, band]) => line(asLabel(purpose), x, x.map((n) => kib(band[n])), { width: 0, shape: "hv" },
      { stackgroup: "live", fillcolor: colourOf(purpose), hoverinfo: "skip" }));
  const top = line("", x, x.map((n) => kib(totalAt(n))), { width: 0, shape: "hv" }, {
    showlegend: false,
    text: x.map((n) => asLabel(steps[n].kind)),
    hovertemplate: "step %{x}, %{text}: %{y:,.1f} KiB<extra></extra>",
  });
  // Further off, the limit would flatten the curve.
  const limit = 3 * ipu.peak > data.limit ? [limitLine(x.at(-1) ?? 1)] : [];
  const layout = { ...structuredClone(data.layouts.liveness), shapes: cursor(ipu.peak_step) };
  return draw("liveness", { data: [...bands, top, ...limit], layout });
}

// The fullest of each run of steps, so that a chart has no more points than a screen has pixels.
function thinned(numbers, totalAt, wanted) {
  const run = Math.ceil(numbers.length / 1500);
  const kept = [];
  for (let start = 0; start < numbers.length; start += run) {
    const part = numbers.slice(start, start + run);
    kept.push(part.includes(wanted) ? wanted : part.reduce((a, b) => (totalAt(b) > totalAt(a) ? b : a)));
  }
  return kept;
}

function drawTiles(ipu) {
  const x = ipu.tile_bytes.map((_, n) => n);
  const over = ipu.tile_bytes.filter((n) => n > data.limit).length;
  const mean = ipu.tile_bytes.reduce((a, b) => a + b) / x.length;
  byId("tiles_heading").textContent = `Memory by tile on IPU ${ipu.index}: the mean is ${bytes(Math.round(mean))}, `
    + `the most ${bytes(ipu.peak)}${over ? `; over the limit: ${count(over)}` : ""}`;
  const area = (name, amounts, color) => line(name, x, amounts.map(kib), { color, width: 1, shape: "hvh" },
    { fill: "tozeroy", fillcolor: color, hovertemplate: "tile %{x}: %{y:,.1f} KiB" });
  const traces = [area("at its own peak", ipu.tile_bytes, "#e69f00"), area("always live", ipu.always_live_bytes, "#0072b2")];
  return draw("tiles", { data: [...traces, limitLine(x.length - 1)], layout: structuredClone(data.layouts.tiles) });
}

let watched;
function watch(index) {
  const { tensors, lifetimes, overheads, ...rest } = data.ipus[index];
  const own = steps.flatMap((step, n) => (step.ipu === index || n === rest.peak_step ? [n] : []));
  watched = { ...rest, index, steps: own, tensors: rowsOf(tensors), lifetimes: rowsOf(lifetimes), overheads: rowsOf(overheads) };
  byId("ipu").value = index;
  showStep(watched, watched.peak_step);
  return Promise.all([drawLiveness(watched), drawTiles(watched)]);
}

async function choose(step) {
  if (!steps[step]) return;
  if (!watched.steps.includes(step)) await watch(steps[step].ipu);
  showStep(watched, step);
  await Plotly.relayout("liveness", { shapes: cursor(step) });
}

byId("ipu").append(...data.ipus.map((ipu, n) => new Option(`${n} (${bytes(ipu.peak)})`, n)));
byId("ipu").onchange = (event) => watch(Number(event.target.value));
byId("step").max = steps.length - 1;
byId("step").onchange = (event) => choose(Number(event.target.value));
byId("peak").onclick = () => choose(watched.peak_step);
drawings.push(watch(data.fullest).then(() => byId("liveness").on("plotly_click", ({ points }) => choose(points[0].x))));

const beneath = (key) => (text, row) => [text, element("small", "", row[key])];
sortableTable(byId("op_table"), [
  { title: "Op", key: "kind", kind: "word", show: beneath("section") },
  { title: "Where", key: "module", kind: "text", show: beneath("line") },
  { title: "Shapes", key: "shapes", kind: "text" },
  ...(data.ipus.length > 1 ? [{ title: "IPU", key: "ipu", kind: "number" }] : []),
  { title: "Calls", key: "runs", kind: "number", show: count },
  { title: "Cycles", key: "busy_cycles", kind: "number", show: count },
  { title: "Awaited", key: "cycles", kind: "number", show: (n) => percent(n / (data.cycles || 1)) },
  { title: "Of peak", key: "peak_share", kind: "number", show: (share) => (share ? percent(share) : "") },
  { title: "Tiles", key: "tiles", kind: "number", show: count },
  { title: "Exchange", key: "exchange_bytes", kind: "number", show: bytes },
  { title: "Limited by", key: "limit", kind: "word" },
  { title: "Plan", key: "plan", kind: "text" },
], "ops", "cycles", 25)(ops);

const awaited = ops.filter((op) => op.cycles);
showTree(byId("modules"), awaited.map((op) => [[...pathOf(op.module || `(${op.section})`), op.kind], op.cycles]), count);
