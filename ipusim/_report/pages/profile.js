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
const named = (purpose) => [swatch(colourOf(purpose)), purpose];
const limitTo = (end) => ({ kind: "limit", name: "tile memory", colour: "#c62828", x: [0, end], y: [data.limit, data.limit].map(kib) });
const kibUpTo = (most) => ({ title: "KiB", range: [0, 1.05 * kib(Math.max(1, most))] });

const showLive = sortableTable(byId("live"), [
  { title: "Tensor", key: "name", kind: "text" },
  { title: "Type", key: "type", kind: "word" },
  { title: "Purpose", key: "purpose", kind: "word", show: named },
  { title: "On this tile", key: "tile_bytes", kind: "number", show: bytes },
  { title: "On all tiles", key: "bytes", kind: "number", show: (n) => (n ? bytes(n) : "") },
  { title: "Source", key: "source", kind: "text" },
], "tensors", "tile_bytes", 10);

const totalAt = (ipu, step) => (step === ipu.peak_step ? ipu.peak : steps[step].live_bytes);

// As `Report.live_at` does.
function liveAt(ipu, step) {
  const live = ipu.lifetimes.filter((x) => x.first <= step && step <= x.last).map((x) => ipu.tensors[x.tensor]);
  live.push(...ipu.overheads);
  const total = totalAt(ipu, step);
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
  const row = ([purpose, n]) => element("div", "row", element("span", "", ...named(purpose)),
    meter(n / total, `${bytes(n)} (${percent(n / total)})`, `${colourOf(purpose)}66`));
  byId("purposes").replaceChildren(...[...sums].sort((a, b) => b[1] - a[1]).map(row));
  drawLiveness(ipu, step);
}

// For each purpose, from the bottom up, the bytes below its top at each of these steps.
function stackedBands(ipu, shown) {
  const changes = new Map();
  const add = ({ purpose, tile_bytes }, first, last) => {
    if (!changes.has(purpose)) changes.set(purpose, new Float64Array(steps.length + 1));
    changes.get(purpose)[first] += tile_bytes;
    changes.get(purpose)[last + 1] -= tile_bytes;
  };
  for (const x of ipu.overheads) add(x, 0, steps.length - 1);
  for (const x of ipu.lifetimes) add(ipu.tensors[x.tensor], x.first, x.last);
  changes.delete(ipu.rest);

  const order = Object.keys(data.colours);
  let tops = shown.map(() => 0);
  const bands = [...changes].sort((a, b) => order.indexOf(a[0]) - order.indexOf(b[0])).map(([purpose, band]) => {
    for (let n = 1; n < band.length; n++) band[n] += band[n - 1];
    tops = tops.map((top, n) => top + band[shown[n]]);
    return [purpose, tops];
  });
  return [...bands, [ipu.rest, shown.map((n) => totalAt(ipu, n))]];
}

// It runs over this IPU's own steps, and leaves out those of the others.
function drawLiveness(ipu, step) {
  const { shown } = ipu;
  const along = shown.map((_, n) => n);
  const areas = ipu.bands.map(([name, tops]) => ({ kind: "area", name, colour: colourOf(name), x: along, y: tops.map(kib) }));
  const isNear = 3 * ipu.peak > data.limit; // further off, the limit would flatten the curve
  const ticks = [...new Set([0, 1, 2, 3, 4, 5, 6, 7].map((n) => Math.floor(n * shown.length / 8)))];
  draw(byId("liveness"), {
    series: [...areas.reverse(), ...(isNear ? [limitTo(shown.length)] : [])],
    height: 260,
    x: { title: "step", range: [0, Math.max(1, shown.length)], ticks: ticks.map((n) => [n + 0.5, count(shown[n] ?? 0)]) },
    y: kibUpTo(Math.max(ipu.peak, isNear ? data.limit : 0)),
    cursor: shown.findLastIndex((n) => n <= step) + 0.5,
    pick: (at) => choose(shown[Math.max(0, Math.min(shown.length - 1, Math.floor(at)))]),
  });
}

// The fullest of each run of steps, so that a chart has no more points than a screen has pixels.
function thinned(ipu) {
  // A call's own step lacks the arguments that it hands over. The steps inside it have them.
  const numbers = ipu.steps.filter((n) => n === ipu.peak_step || !(steps[n + 1]?.depth > steps[n].depth));
  const run = Math.ceil(numbers.length / 600);
  const kept = [];
  for (let start = 0; start < numbers.length; start += run) {
    const part = numbers.slice(start, start + run);
    const fullest = part.reduce((a, b) => (totalAt(ipu, b) > totalAt(ipu, a) ? b : a));
    kept.push(part.includes(ipu.peak_step) ? ipu.peak_step : fullest);
  }
  return kept;
}

function drawTiles(ipu) {
  const x = ipu.tile_bytes.map((_, n) => n);
  const over = ipu.tile_bytes.filter((n) => n > data.limit).length;
  const mean = ipu.tile_bytes.reduce((a, b) => a + b) / x.length;
  byId("tiles_heading").textContent = `Memory by tile on IPU ${ipu.index}: the mean is ${bytes(Math.round(mean))}, `
    + `the most ${bytes(ipu.peak)}${over ? `; over the limit: ${count(over)}` : ""}`;
  const area = (name, amounts, colour) => ({ kind: "area", name, colour, x, y: amounts.map(kib) });
  const series = [area("at its own peak", ipu.tile_bytes, "#e69f00"), area("always live", ipu.always_live_bytes, "#0072b2"), limitTo(x.length)];
  draw(byId("tiles"), { series, height: 270, x: { title: "tile", range: [0, x.length] }, y: kibUpTo(Math.max(ipu.peak, data.limit)) });
}

let watched;
function watch(index) {
  const { tensors, lifetimes, overheads, ...rest } = data.ipus[index];
  const own = steps.flatMap((step, n) => (step.ipu === index || n === rest.peak_step ? [n] : []));
  watched = { ...rest, index, steps: own, tensors: rowsOf(tensors), lifetimes: rowsOf(lifetimes), overheads: rowsOf(overheads) };
  watched.shown = thinned(watched);
  watched.bands = stackedBands(watched, watched.shown);
  byId("ipu").value = index;
  showStep(watched, watched.peak_step);
  drawTiles(watched);
}

function choose(step) {
  if (!steps[step]) return;
  if (!watched.steps.includes(step)) watch(steps[step].ipu);
  showStep(watched, step);
}

byId("ipu").append(...data.ipus.map((ipu, n) => new Option(`${n} (${bytes(ipu.peak)})`, n)));
byId("ipu").onchange = (event) => watch(Number(event.target.value));
byId("step").max = steps.length - 1;
byId("step").onchange = (event) => choose(Number(event.target.value));
byId("peak").onclick = () => choose(watched.peak_step);
watch(data.fullest);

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
