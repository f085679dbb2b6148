// Each kernel's speed against its arithmetic per byte, under the two measured roofs. Both axes are logarithmic.

const roofAt = (intensity) => Math.min(profile.roofs.gflops, profile.roofs.gbytes * intensity);

function roofNote(leftOut) {
  const { roofs } = profile;
  const sentences = roofs
    ? [
        "The roofs were measured on this device just after the run: fp32 multiply-adds in registers,",
        `and a pass over ${size(roofs.buffer_bytes)}. Caches and tensor cores can lift a kernel above them,`,
        "and other work on the device lowers them.",
      ]
    : ["No roofs could be measured on this device."];
  sentences.push("Bytes count each input and output once.");
  if (leftOut) sentences.push(`Not shown: ${counted(leftOut, "kernel")} without arithmetic or a measurable time.`);
  return sentences.join(" ");
}

function startRoofline() {
  const plot = byId("roofline");
  const [LEFT, RIGHT, TOP, BOTTOM, HEIGHT] = [58, 14, 8, 34, 300];
  const { roofs } = profile;
  const points = byCost.filter((kernel) => kernel.intensity && kernel.gflops);
  const ridge = roofs ? roofs.gflops / roofs.gbytes : 1;
  byId("roof-note").textContent = roofNote(kernels.length - points.length);

  function range(values, below, above) {
    const logs = values.map(Math.log10).sort((a, b) => a - b);
    return [logs[0] - below, logs.at(-1) + above];
  }
  const across = range([ridge / 10, ridge * 5, ...points.map((kernel) => kernel.intensity)], 0.25, 0.25);
  const heights = roofs ? [roofAt(ridge / 10), roofs.gflops] : [1];
  const up = range([...heights, ...points.map((kernel) => kernel.gflops)], 0.3, 0.4);
  const fraction = (value, [low, high]) => (Math.log10(value) - low) / (high - low);
  const xOf = (value) => LEFT + fraction(value, across) * (plot.clientWidth - LEFT - RIGHT);
  const yOf = (value) => HEIGHT - BOTTOM - fraction(value, up) * (HEIGHT - BOTTOM - TOP);

  function* ticks([low, high]) {
    for (let power = Math.floor(low); power <= high; power++) {
      const values = (high - low < 4 ? [1, 3] : [1]).map((factor) => factor * 10 ** power);
      yield* values.filter((value) => low <= Math.log10(value) && Math.log10(value) <= high);
    }
  }

  function* axes() {
    const [right, base] = [plot.clientWidth - RIGHT, HEIGHT - BOTTOM];
    const text = (x, y, anchor, words, more) => svg("text", { x, y, "text-anchor": anchor, ...more }, words);
    for (const value of ticks(across)) {
      yield svg("line", { class: "grid", x1: xOf(value), x2: xOf(value), y1: TOP, y2: base });
      yield text(xOf(value), base + 14, "middle", threeDigits(value));
    }
    for (const value of ticks(up)) {
      yield svg("line", { class: "grid", x1: LEFT, x2: right, y1: yOf(value), y2: yOf(value) });
      yield text(LEFT - 5, yOf(value) + 4, "end", value < 1000 ? threeDigits(value) : `${value / 1000}k`);
    }
    yield svg("path", { class: "grid", fill: "none", d: `M${LEFT},${TOP}V${base}H${right}` });
    yield text((LEFT + right) / 2, HEIGHT - 4, "middle", "FLOP per byte");
    yield text(-base / 2, 11, "middle", "GFLOP/s", { transform: "rotate(-90)" });
  }

  function* roof() {
    const start = Math.max(10 ** across[0], 10 ** up[0] / roofs.gbytes);
    const [x0, y0, x1, y1] = [xOf(start), yOf(roofAt(start)), xOf(ridge), yOf(roofs.gflops)];
    const right = plot.clientWidth - RIGHT;
    yield svg("path", { class: "roof", d: `M${x0},${y0}L${x1},${y1}H${right}` });
    const name = (place, text) => svg("text", { class: "roof-name", "text-anchor": "end", ...place }, text);
    const slope = (Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI;
    yield name({ x: right, y: y1 - 12 }, `fp32, ${threeDigits(roofs.gflops)} GFLOP/s`);
    yield name(
      { x: 12, y: -7, "text-anchor": "start", transform: `translate(${x0},${y0}) rotate(${slope})` },
      `memory, ${threeDigits(roofs.gbytes)} GB/s`,
    );
  }

  const circle = (kernel, margin) => ({
    cx: xOf(kernel.intensity),
    cy: yOf(kernel.gflops),
    r: 2.5 + 6.5 * Math.sqrt(kernel.ms / byCost[0].ms) + margin,
  });

  function dot(kernel) {
    const look = { class: isShown(kernel) ? "kernel" : "kernel faded", fill: colourOf(kernel.operator) };
    const element = svg("circle", { ...circle(kernel, 0), ...look, "data-number": kernel.number }, tooltip(kernel));
    element.addEventListener("click", () => change({ selected: kernel }));
    return element;
  }

  listeners.push(() => {
    plot.setAttribute("height", HEIGHT);
    replace(plot, [...axes(), ...points.map(dot), ...(roofs ? roof() : [])]);
    if (points.includes(view.selected)) plot.append(svg("circle", { ...circle(view.selected, 2), class: "outline" }));
  });
}
