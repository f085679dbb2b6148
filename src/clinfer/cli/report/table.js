// The table of kernels: sorted by a click on a heading, and filtered.

function startTable() {
  const decimals = (value) => (value < 10 ? 2 : value < 100 ? 1 : 0);
  const rate = (value) => (value >= 0.01 ? value.toFixed(decimals(value)) : value ? "<0.01" : "–");
  const numeric = (title, key, text) => ({ title, key, numeric: true, value: (kernel) => kernel[key], text });
  const words = (title, key, text) => ({ title, key, value: text, text });
  const elements = (kernel) => kernel.shape.reduce((product, extent) => product * extent, 1);
  const columns = [
    numeric("#", "number", (kernel) => kernel.number),
    words("operator", "operator", (kernel) => kernel.operator),
    { ...words("output", "shape", shapeOf), value: elements },
    numeric("ms", "ms", (kernel) => kernel.ms.toFixed(byCost[0].ms < 0.1 ? 4 : 3)),
    numeric("share", "share", (kernel) => percent(kernel.share)),
    numeric("GFLOP/s", "gflops", (kernel) => rate(kernel.gflops)),
    numeric("GB/s", "gbytes", (kernel) => rate(kernel.gbytes)),
    words("layers", "layers", (kernel) => kernel.layers.join(", ")),
  ];
  const [table, scroller] = [byId("kernels"), byId("scroller")];
  const classOf = (column) => `${column.key} ${column.numeric ? "numeric" : ""}`;
  const compareText = new Intl.Collator("en", { numeric: true }).compare;
  let [sorted, descending, shown] = [columns.find((column) => column.key === "ms"), true, []];

  function rowOf(kernel) {
    const row = html("tr", {}, ...columns.map((column) => html("td", { class: classOf(column) }, column.text(kernel))));
    row.querySelector(".operator").prepend(swatch(kernel.operator));
    row.querySelector(".layers").title = kernel.layers.join("\n");
    row.querySelector(".share").style.setProperty("--bar", percent(kernel.ms / (byCost[0].ms || 1)));
    row.addEventListener("click", () => change({ selected: kernel }));
    return row;
  }
  const rows = new Map(kernels.map((kernel) => [kernel, rowOf(kernel)]));

  function arrange() {
    const order = (a, b) => (typeof a === "string" ? compareText(a, b) : a - b);
    shown = kernels.filter(isShown).sort((a, b) => (descending ? -1 : 1) * order(sorted.value(a), sorted.value(b)));
    replace(table.tBodies[0], shown.map((kernel) => rows.get(kernel)));
    for (const column of columns) column.heading.removeAttribute("aria-sort");
    sorted.heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const time = duration(shown.reduce((sum, kernel) => sum + kernel.ms, 0));
    const part = shown.length < kernels.length ? `${shown.length} of ` : "";
    byId("shown").textContent = `${part}${counted(kernels.length, "kernel")}, ${time}`;
    scroller.scrollTop = 0;
  }

  // Not scrollIntoView, which would move the whole page too.
  function reveal(row) {
    const least = row.offsetTop + row.offsetHeight - scroller.clientHeight;
    scroller.scrollTop = Math.min(Math.max(scroller.scrollTop, least), row.offsetTop - table.tHead.offsetHeight);
  }

  for (const column of columns) {
    column.heading = html("th", { scope: "col", class: classOf(column) }, html("button", {}, column.title));
    column.heading.addEventListener("click", () => {
      descending = sorted === column ? !descending : !["number", "operator", "layers"].includes(column.key);
      sorted = column;
      arrange();
    });
    table.tHead.rows[0].append(column.heading);
  }
  scroller.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const next = step && shown[shown.indexOf(view.selected) + step];
    if (step) event.preventDefault();
    if (next) change({ selected: next });
  });
  byId("filter").addEventListener("input", (event) => change({ text: event.target.value }));

  listeners.push((changes) => {
    if ("text" in changes || "operator" in changes) arrange();
    for (const [kernel, row] of rows) row.setAttribute("aria-current", kernel === view.selected);
    if (shown.includes(changes.selected)) reveal(rows.get(changes.selected));
  });
}
