// A table that sorts and filters, and a tree that opens. Both make only the rows that are shown.
const count = (n) => n.toLocaleString("en-US");
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);

function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, n)) / 10));
  return power ? `${(n / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${n} B`;
}

function meter(share, label, colour = "") {
  const bar = element("i", "");
  Object.assign(bar.style, { width: `${100 * Math.min(1, share)}%`, background: colour });
  return element("span", "meter", bar, element("span", "", label));
}

// A column has a title, a key into each row, a class, and perhaps a function that shows a cell.
function sortableTable(host, columns, noun, sortedBy, pageRows) {
  const filter = Object.assign(element("input", ""), { type: "search", placeholder: `Filter ${noun}` });
  filter.ariaLabel = filter.placeholder;
  const [status, more, body] = [element("small", ""), element("button", "", "Show more"), element("tbody", "")];
  let [rows, shown, direction] = [[], pageRows, -1];

  const heads = columns.map(({ title, key, kind }) => {
    const button = element("button", "", title);
    button.onclick = () => {
      direction = key === sortedBy ? -direction : kind === "number" ? -1 : 1;
      sortedBy = key;
      refresh();
    };
    return element("th", kind, button);
  });

  function refresh() {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const text = (row) => Object.values(row).filter((x) => typeof x === "string").join(" ").toLowerCase();
    const chosen = rows.filter((row) => words.every((word) => text(row).includes(word)));
    chosen.sort((a, b) => direction * ((a[sortedBy] > b[sortedBy]) - (a[sortedBy] < b[sortedBy])));
    const cell = (row, { key, kind, show }) => element("td", kind, ...[show ? show(row[key], row) : row[key]].flat());
    body.replaceChildren(...chosen.slice(0, shown).map((row) => element("tr", "", ...columns.map((c) => cell(row, c)))));
    status.textContent = `${count(Math.min(shown, chosen.length))} of ${count(chosen.length)} ${noun}`;
    more.hidden = shown >= chosen.length;
    const order = direction > 0 ? "ascending" : "descending";
    heads.forEach((head, n) => { head.ariaSort = columns[n].key === sortedBy ? order : null; });
  }

  filter.oninput = refresh;
  more.onclick = () => { shown += 10 * pageRows; refresh(); };
  const table = element("table", "", element("thead", "", element("tr", "", ...heads)), body);
  host.append(element("div", "controls", filter, status, more), element("div", "scroll", table));
  return (given) => { rows = given; refresh(); };
}

// Each entry is a path, as a list of names, and an amount.
function showTree(host, entries, show) {
  const node = () => ({ amount: 0, children: new Map() });
  const root = node();
  for (const [path, amount] of entries) {
    let here = root;
    root.amount += amount;
    for (const name of path) {
      if (!here.children.has(name)) here.children.set(name, node());
      here = here.children.get(name);
      here.amount += amount;
    }
  }

  function branch([name, { amount, children }]) {
    const share = amount / (root.amount || 1);
    const label = [element("span", "", name), meter(share, `${show(amount)} (${percent(share)})`)];
    if (!children.size) return element("div", "row", ...label);
    const inside = element("div", "");
    const details = element("details", "", element("summary", "row", ...label), inside);
    details.ontoggle = () => inside.replaceChildren(...(details.open ? branches(children) : []));
    return details;
  }

  const branches = (children) => [...children].sort((a, b) => b[1].amount - a[1].amount).map(branch);
  host.replaceChildren(...branches(root.children));
}
