// Numbers as text. Times are in nanoseconds.

const TIME_UNITS = [
  [1e9, "s"],
  [1e6, "ms"],
  [1e3, "µs"],
  [1, "ns"],
];

function timeUnit(ns) {
  const [size, name] = TIME_UNITS.find(([size]) => Math.abs(ns) >= size) ?? TIME_UNITS.at(-1);
  return { size, name };
}

function duration(ns) {
  const { size, name } = timeUnit(ns);
  return `${Number((ns / size).toPrecision(4))} ${name}`;
}

/** A moment, with as many decimals as tell it from one that is `resolution` away. */
function moment(ns, resolution, unit = timeUnit(ns)) {
  const decimals = clamp(Math.ceil(Math.log10(unit.size / resolution) - 1e-9), 0, Math.log10(unit.size));
  return `${(ns / unit.size).toFixed(decimals)} ${unit.name}`;
}

const count = (number) => number.toLocaleString("en-US");
const counted = (number, noun, plural = `${noun}s`) => `${count(number)} ${number === 1 ? noun : plural}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;

/** Four digits and a prefix, as in "2.981 TB/s". */
function quantity(value, unit = "", base = 1000, prefixes = ["", "k", "M", "G", "T", "P"]) {
  const power = clamp(
    Math.floor(Math.log(Math.abs(value) || 1) / Math.log(base) + 1e-9),
    0,
    prefixes.length - 1,
  );
  return `${Number((value / base ** power).toPrecision(4))} ${prefixes[power]}${unit}`.trim();
}

const UNITS_BY_ENDING = { _mhz: " MHz", _w: " W", _c: " °C" };

/** The value of a column or a reading, in the unit that its name ends in. */
function valueOfField(name, value) {
  if (name.endsWith("_ns")) return duration(value);
  if (name.endsWith("bytes")) return quantity(value, "B", 1024, ["", "Ki", "Mi", "Gi", "Ti"]);
  if (name.endsWith("_active")) return percent(value);
  if (name.endsWith("bytes_per_s")) return quantity(value, "B/s");
  const unit = Object.entries(UNITS_BY_ENDING).find(([ending]) => name.endsWith(ending))?.[1] ?? "";
  return `${Number.isInteger(value) ? count(value) : Number(value.toPrecision(4))}${unit}`;
}

/** A column's name as a heading: "cpu_wait_ns" becomes "CPU wait". */
function headingOf(name) {
  const words = name
    .replace(/_ns$/, "")
    .replaceAll("_", " ")
    .replace(/\b[cg]pu\b/, (unit) => unit.toUpperCase());
  return words[0].toUpperCase() + words.slice(1);
}
