// The header and the operators' legend, and the start of everything else.

function startHeader() {
  document.title = `${profile.title} · clinfer profile`;
  byId("title").textContent = profile.title;
  replace(byId("facts"), profile.facts.map((fact) => html("span", {}, fact)));
  const totals = [
    ["whole call", profile.total_ms],
    ["kernels", profile.kernel_ms],
    ["gaps", profile.gap_ms],
    ["host layers", profile.host_ms],
    ["upload", profile.upload_ms],
    ["download", profile.download_ms],
  ];
  replace(byId("totals"), definitions(totals.filter(([, ms]) => ms).map(([name, ms]) => [name, duration(ms)])));
}

function startLegend() {
  for (const operator of ranking) {
    const share = html("span", { class: "quiet" }, percent(operators.get(operator)));
    const button = html("button", {}, swatch(operator), `${operator} `, share);
    button.addEventListener("click", () => change({ operator: view.operator === operator ? null : operator }));
    listeners.push(() => button.setAttribute("aria-pressed", view.operator === operator));
    byId("operators").append(button);
  }
}

startHeader();
startTimeline();
if (kernels.length) {
  startLegend();
  startTable();
  startRoofline();
  startDetails();
} else {
  for (const id of ["table-section", "roofline-section", "details-section"]) byId(id).hidden = true;
}
change({ ...view });
// The plots are drawn in pixels. The scroll bar that the first drawing brings changes their width too.
let drawnWidth = 0;
new ResizeObserver(([{ contentRect }]) => {
  if (contentRect.width !== drawnWidth) requestAnimationFrame(() => change({}));
  drawnWidth = contentRect.width;
}).observe(document.body);
