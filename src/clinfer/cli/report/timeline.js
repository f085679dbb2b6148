// Kernels, transfers and host layers on one time axis, which a drag zooms.

function startTimeline() {
  const plot = byId("timeline");
  const [LEFT, RIGHT, LANE, AXIS, LEAST_DRAG] = [66, 24, 19, 18, 5];
  const lanes = [
    { name: "kernels", events: kernels, height: 2 * LANE },
    { name: "transfers", events: profile.spans.filter((span) => span.kind !== "host"), height: LANE },
    { name: "host", events: profile.spans.filter((span) => span.kind === "host"), height: LANE },
  ].filter((lane) => lane.events.length);
  const bottom = lanes.reduce((sum, lane) => sum + lane.height, 0);
  const end = [...kernels, ...profile.spans].reduce((most, each) => Math.max(most, each.start_ms + each.ms), 1e-3);
  let [from, to] = [0, end];

  const width = () => plot.clientWidth - LEFT - RIGHT;
  const xOf = (ms) => LEFT + (width() * (Math.min(Math.max(ms, from), to) - from)) / (to - from);
  const timeAt = (x) => from + Math.min(Math.max((x - LEFT) / width(), 0), 1) * (to - from);

  function* axis() {
    const least = (to - from) / Math.max(width() / 90, 1);
    const power = 10 ** Math.floor(Math.log10(least));
    const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => each >= least);
    const decimals = Math.max(0, -Math.floor(Math.log10(step) + 1e-9));
    for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
      const x = xOf(tick * step);
      yield svg("line", { class: "grid", x1: x, x2: x, y1: 0, y2: bottom + 3 });
      yield svg("text", { x, y: bottom + 15, "text-anchor": "middle" }, `${(tick * step).toFixed(decimals)} ms`);
    }
  }

  function spanBar(span, box) {
    const text = [`${span.kind}: ${duration(span.ms)}`, ...span.layers].join("\n");
    return svg("rect", { ...box, class: "span" }, svg("title", {}, text));
  }

  function kernelBar(kernel, box, faded) {
    const look = { class: faded ? "kernel faded" : "kernel", fill: colourOf(kernel.operator) };
    return svg("rect", { ...box, ...look, "data-number": kernel.number }, tooltip(kernel));
  }

  function* bars() {
    let [top, outline] = [0, null];
    for (const lane of lanes) {
      yield svg("text", { x: 0, y: top + lane.height / 2 + 4 }, lane.name);
      for (const event of lane.events.filter((each) => each.start_ms <= to && each.start_ms + each.ms >= from)) {
        const x = xOf(event.start_ms);
        const room = xOf(event.start_ms + event.ms) - x;
        const box = { x, y: top + 2, width: room > 4 ? room - 0.7 : Math.max(room, 1), height: lane.height - 4 };
        const faded = !event.kind && !isShown(event);
        yield event.kind ? spanBar(event, box) : kernelBar(event, box, faded);
        const name = event.operator ?? (event.layers.join(", ") || event.kind);
        if (!faded && room > 7.5 * name.length + 8) {
          yield svg("text", { class: "name", x: x + 5, y: top + lane.height / 2 + 4 }, name);
        }
        if (event === view.selected) outline = svg("rect", { ...box, class: "outline" });
      }
      top += lane.height;
    }
    if (outline) yield outline;
  }

  function draw() {
    plot.setAttribute("height", bottom + AXIS);
    replace(plot, [...axis(), ...bars()]);
    byId("whole-run").hidden = from === 0 && to === end;
  }

  function zoom(start, stop) {
    if (stop - start > 1e-5) [from, to] = [start, stop];
    draw();
  }

  plot.addEventListener("pointerdown", (down) => {
    if (down.button) return;
    const local = (event) => event.clientX - plot.getBoundingClientRect().left;
    const ends = (event) => [local(down), local(event)].sort((a, b) => a - b);
    const brush = plot.appendChild(svg("rect", { class: "brush", y: 0, height: bottom }));
    plot.setPointerCapture(down.pointerId);
    plot.onpointermove = (event) => filled(brush, { x: ends(event)[0], width: ends(event)[1] - ends(event)[0] }, []);
    plot.onpointerup = plot.onpointercancel = (event) => {
      plot.onpointermove = plot.onpointerup = plot.onpointercancel = null;
      brush.remove();
      if (event.type === "pointercancel") return;
      const [left, right] = ends(event);
      if (right - left >= LEAST_DRAG) zoom(timeAt(left), timeAt(right));
      else if (down.target.dataset.number) change({ selected: kernels[down.target.dataset.number - 1] });
    };
  });
  byId("whole-run").addEventListener("click", () => zoom(0, end));

  listeners.push(({ selected }) => {
    const outOfSight = selected && (selected.start_ms > to || selected.start_ms + selected.ms < from);
    const start = outOfSight ? Math.max(0, selected.start_ms - (to - from) / 2) : from;
    if (outOfSight) [from, to] = [start, start + to - from];
    draw();
  });
}
