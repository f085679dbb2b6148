// The selected kernel's figures and source.

const KEYWORDS = String.raw`__\w+|#\w+|const|restrict|static|inline|typedef|for|while|if|else|return|break|void`;
const TYPES = String.raw`(?:u?(?:char|short|int|long)|half|float|double|bool)\d*`;
const TOKEN = new RegExp(
  String.raw`(?<comment>//.*)|(?<!\w)(?:(?<keyword>${KEYWORDS}|${TYPES})(?!\w)|(?<number>\d[\w.]*))`,
  "g",
);

function* coloured(source) {
  let done = 0;
  for (const match of source.matchAll(TOKEN)) {
    yield source.slice(done, match.index);
    yield html("span", { class: Object.keys(match.groups).find((kind) => match.groups[kind]) }, match[0]);
    done = match.index + match[0].length;
  }
  yield source.slice(done);
}

function againstRoof(kernel) {
  if (!profile.roofs || !kernel.ms) return "";
  const [arithmetic, memory] = [kernel.gflops / profile.roofs.gflops, kernel.gbytes / profile.roofs.gbytes];
  return `${(100 * Math.max(arithmetic, memory)).toFixed(0)}% of the ${arithmetic > memory ? "fp32" : "memory"} roof`;
}

function startDetails() {
  listeners.push(({ selected: kernel }) => {
    if (!kernel) return;
    const arithmetic = scaled(kernel.flops, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
    const sharing = kernels.filter((each) => each.source === kernel.source).length;
    const properties = [
      ["time", `${duration(kernel.ms)}, ${percent(kernel.share)} of all kernels`],
      ["output", shapeOf(kernel)],
      ["arithmetic", kernel.flops ? `${arithmetic} at ${threeDigits(kernel.gflops)} GFLOP/s` : "none"],
      ["traffic", `${size(kernel.nbytes)} at ${threeDigits(kernel.gbytes)} GB/s`],
      ["reaches", againstRoof(kernel)],
      ["schedule", `${kernel.schedule} (${kernel.tuned ? "tuned" : "not tuned"})`],
      ["program", `${kernel.name}${sharing > 1 ? `, shared by ${sharing} kernels` : ""}`],
      ["layers", kernel.layers.join("\n")],
    ];
    replace(byId("selected"), [swatch(kernel.operator), `#${kernel.number} ${kernel.operator}`]);
    replace(byId("properties"), definitions(properties.filter(([, value]) => value)));
    replace(byId("source"), coloured(profile.sources[kernel.source]));
  });
}
