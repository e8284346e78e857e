// Unpacks the page's data. `packing.py` and `columns.py` describe the formats.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const columns = new Map(data.columns.map((column) => [column.key, column]));
const METRES_PER_DEGREE = 111195;
const city = {};

/** Makes an element. Its children are nodes or plain text, so nothing of the user's is ever read as markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== null && child !== false));
  return made;
}

async function inflate(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

const unpackJson = async (text) => JSON.parse(new TextDecoder().decode(await inflate(text)));

async function unpackIntegers(text) {
  const planes = await inflate(text), count = planes.length / 4, values = new Uint32Array(count);
  for (let at = 0; at < count; at++) {
    values[at] = planes[at] | (planes[count + at] << 8) | (planes[2 * count + at] << 16) | (planes[3 * count + at] << 24);
  }
  return values;
}

async function unpackSteps(text) {
  let total = 0;
  return Int32Array.from(await unpackIntegers(text), (step) => (total += (step >>> 1) ^ -(step & 1)));
}

async function unpackLines(packed) {
  const [lon, lat, starts] = await Promise.all([packed.lon, packed.lat, packed.starts].map(unpackSteps));
  return Array.from({ length: starts.length - 1 }, (_, line) => {
    const points = [];
    for (let at = starts[line]; at < starts[line + 1]; at++) points.push([lon[at] / 1e6, lat[at] / 1e6]);
    return points;
  });
}

/** Resolves to a function from a road to its value in a column, which is null where it is unknown. */
function valuesOf(key) {
  const column = columns.get(key);
  column.values ??= Promise.all([unpackJson(column.distinct), unpackIntegers(column.codes)]).then(
    ([distinct, codes]) => (road) => (codes[road] ? distinct[codes[road] - 1] : null),
  );
  return column.values;
}

async function loadCity() {
  const parts = [unpackLines(data.lines), unpackSteps(data.streets), unpackJson(data.ids), valuesOf("name"), valuesOf("highway")];
  [city.lines, city.streetOf, city.ids, city.nameOf, city.classOf] = await Promise.all(parts);
  // A street's line runs the way of its first road.
  city.roadsOf = city.lines.map(() => []);
  city.streetOf.forEach((street, road) => city.roadsOf[street].push(road));
}

const titleOf = (road) => city.nameOf(road) ?? `Unnamed ${city.classOf(road) ?? ""} road`.replace("  ", " ");
const lineOf = (road) => city.lines[city.streetOf[road]];

function numberText(value) {
  const options = { maximumSignificantDigits: 15, useGrouping: Math.abs(value) >= 10000 };
  return value.toLocaleString("en", Math.abs(value) < 1e-4 && value ? { notation: "scientific" } : options);
}

function valueText(column, value) {
  if (value === null) return "unknown";
  const caption = column.classes?.find((one) => one.value === value)?.caption;
  return column.hasNumbers ? `${numberText(value)} ${column.unit}`.trim() : caption ? `${value} · ${caption}` : value;
}

/** Returns the metres from a point to a line, on a plane around the point. */
function metresToLine([lon, lat], line) {
  const squeeze = Math.cos((lat * Math.PI) / 180);
  let least = Infinity;
  for (let at = 1; at < line.length; at++) {
    const x = (line[at - 1][0] - lon) * squeeze, y = line[at - 1][1] - lat;
    const dx = (line[at][0] - line[at - 1][0]) * squeeze, dy = line[at][1] - line[at - 1][1];
    const along = Math.max(0, Math.min(1, -(x * dx + y * dy) / (dx * dx + dy * dy || 1)));
    least = Math.min(least, (x + along * dx) ** 2 + (y + along * dy) ** 2);
  }
  return Math.sqrt(least) * METRES_PER_DEGREE;
}

function metresBetween(one, other) {
  const side = (a, b, c) => Math.sign((b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0]));
  const cross = (a, b, c, d) => side(a, b, c) !== side(a, b, d) && side(c, d, a) !== side(c, d, b);
  if (one.some((b, i) => i && other.some((d, j) => j && cross(one[i - 1], b, other[j - 1], d)))) return 0;
  return Math.min(...one.map((point) => metresToLine(point, other)), ...other.map((point) => metresToLine(point, one)));
}

function middleOf(line) {
  const [before, after] = [line[(line.length - 1) >> 1], line[line.length >> 1]];
  return [(before[0] + after[0]) / 2, (before[1] + after[1]) / 2];
}
