"use strict";

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);

function unpack(text, Kind) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Kind(bytes.buffer);
}

// Street s has the points from starts[s] to starts[s + 1], as x and y in metres.
const points = unpack(data.points, Float32Array), starts = unpack(data.starts, Uint32Array);
const photos = unpack(data.photos, Uint32Array), count = data.ids.length;
// The first component of every street, then the second, and so on.
let components = null;
const inflating = new Blob([unpack(data.components, Uint8Array)]).stream().pipeThrough(new DecompressionStream("deflate"));
const inflated = (async () => {
  const all = new Int8Array(count * data.steps.length), reader = inflating.getReader();
  for (let at = 0, part; !(part = await reader.read()).done; at += part.value.length) all.set(part.value, at);
  components = all;
})();

const ALIKES = 10, CLICK_REACH_PX = 12, CHOSEN_COLOUR = "#111", ALIKE_COLOUR = "#d81b60";
const CLUSTER_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a6a00", "#555"];
const PHOTO_BINS = [[0, "none", "#cfcfc8"], [1, "1", "#7fcdbb"], [2, "2–4", "#1d91c0"], [5, "5 or more", "#0c2c84"]];
const PHRASE_FIFTHS = [["no photo", "#cfcfc8"], ["fits least", "#fecc5c"], ["", "#fd8d3c"], ["", "#f03b20"],
  ["", "#bd0026"], ["fits best", "#4a0010"]];

function mixedColour(number) {
  const levels = data.colourLevels, level = (place) => Math.floor(number / levels ** place) % levels;
  return `rgb(${[0, 1, 2].map((place) => 25 + (190 * level(place)) / (levels - 1))})`;
}

const colourings = {
  embedding: {
    groups: unpack(data.colours, Uint8Array),
    colour: mixedColour,
    legend: [["Like colours have like embeddings"]],
  },
  cluster: {
    groups: unpack(data.clusters, Uint8Array),
    colour: (group) => CLUSTER_COLOURS[group],
    legend: CLUSTER_COLOURS.map((colour, group) => [group + 1, colour]),
  },
  photos: {
    groups: photos.map((found) => PHOTO_BINS.findLastIndex(([least]) => found >= least)),
    colour: (group) => PHOTO_BINS[group][2],
    legend: PHOTO_BINS.map(([, words, colour]) => [words, colour]),
  },
  phrase: {
    groups: null,  // They follow the chosen phrase.
    colour: (group) => PHRASE_FIFTHS[group][1],
    legend: PHRASE_FIFTHS,
  },
};

const canvas = element("map"), context = canvas.getContext("2d");
// The streets are drawn here once the view rests. While it moves, this picture is only shifted and scaled.
const still = { canvas: document.createElement("canvas"), view: null, timer: 0 };
// Kept here, since asking the canvas for every point would take most of the drawing time.
let size = canvas.getBoundingClientRect();
let view = { x: 0, y: 0, scale: 1 }, colouring = colourings.embedding, chosen = -1, alikes = [];

// Geometry

function boundsOf(first, end) {
  const box = [Infinity, Infinity, -Infinity, -Infinity];
  for (let i = 2 * first; i < 2 * end; i++) {
    box[i % 2] = Math.min(box[i % 2], points[i]);
    box[2 + (i % 2)] = Math.max(box[2 + (i % 2)], points[i]);
  }
  return box;
}

const boxes = Array.from({ length: count }, (_, street) => boundsOf(starts[street], starts[street + 1]));
const toScreen = (x, y) => [
  size.width / 2 + (x - view.x) * view.scale,
  size.height / 2 - (y - view.y) * view.scale,
];
const toMetres = (left, top) => [
  view.x + (left - size.width / 2) / view.scale,
  view.y - (top - size.height / 2) / view.scale,
];

function middleOf(street) {
  const both = starts[street] + starts[street + 1] - 1, a = 2 * Math.floor(both / 2), b = 2 * Math.ceil(both / 2);
  return [(points[a] + points[b]) / 2, (points[a + 1] + points[b + 1]) / 2];
}

function distanceTo(street, x, y) {
  let least = Infinity;
  for (let i = 2 * starts[street]; i < 2 * starts[street + 1] - 2; i += 2) {
    const dx = points[i + 2] - points[i], dy = points[i + 3] - points[i + 1], ox = x - points[i], oy = y - points[i + 1];
    const along = Math.max(0, Math.min(1, (ox * dx + oy * dy) / (dx * dx + dy * dy || 1)));
    least = Math.min(least, (ox - along * dx) ** 2 + (oy - along * dy) ** 2);
  }
  return Math.sqrt(least);
}

function gapBetween(one, other) {
  let least = Infinity;
  for (const [a, b] of [[one, other], [other, one]]) {
    for (let i = starts[a]; i < starts[a + 1]; i++) least = Math.min(least, distanceTo(b, points[2 * i], points[2 * i + 1]));
  }
  return least;
}

function streetAt(left, top) {
  const [x, y] = toMetres(left, top);
  let nearest = -1, least = CLICK_REACH_PX / view.scale;
  for (let street = 0; street < count; street++) {
    const distance = distanceTo(street, x, y);
    if (distance < least) [nearest, least] = [street, distance];
  }
  return nearest;
}

// Drawing

function trace(path, street) {
  for (let i = starts[street]; i < starts[street + 1]; i++) {
    path[i === starts[street] ? "moveTo" : "lineTo"](...toScreen(points[2 * i], points[2 * i + 1]));
  }
  return path;
}

function cleared(target) {
  [target.width, target.height] = [size.width, size.height].map((side) => Math.max(1, side * devicePixelRatio));
  const pen = target.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}

function drawStreets() {
  const pen = cleared(still.canvas), paths = [];
  const [west, north] = toMetres(0, 0), [east, south] = toMetres(size.width, size.height);
  boxes.forEach((box, street) => {
    if (box[0] <= east && box[2] >= west && box[1] <= north && box[3] >= south) {
      trace((paths[colouring.groups[street]] ??= new Path2D()), street);
    }
  });
  pen.lineWidth = Math.max(1, Math.min(6, 4 * Math.sqrt(view.scale)));
  paths.forEach((path, group) => {
    pen.strokeStyle = colouring.colour(group);
    pen.stroke(path);
  });
  still.view = { ...view };
  show();
}

function mark(street, colour, label) {
  const [left, top] = toScreen(...middleOf(street)), path = trace(new Path2D(), street);
  for (const [style, width] of [["#fff", 9], [colour, 5]]) {
    Object.assign(context, { strokeStyle: style, lineWidth: width, lineCap: "round", lineJoin: "round" }).stroke(path);
  }
  const disc = new Path2D();
  disc.arc(left, top - 14, 9, 0, 2 * Math.PI);
  Object.assign(context, { fillStyle: colour }).fill(disc);
  Object.assign(context, { fillStyle: "#fff", font: "bold 11px sans-serif", textAlign: "center" });
  context.fillText(label, left, top - 10);
}

const metres = (value) => (value < 1000 ? `${Math.round(value)} m` : `${+(value / 1000).toFixed(1)} km`);

function show() {
  cleared(canvas);
  const zoom = view.scale / still.view.scale, [left, top] = toScreen(still.view.x, still.view.y);
  const [width, height] = [still.canvas.width, still.canvas.height].map((side) => (side * zoom) / devicePixelRatio);
  context.drawImage(still.canvas, left - width / 2, top - height / 2, width, height);
  alikes.forEach((street, place) => mark(street, ALIKE_COLOUR, place + 1));
  if (chosen >= 0) mark(chosen, CHOSEN_COLOUR, "★");
  const bar = 10 ** Math.floor(Math.log10(250 / view.scale));
  element("scale").style.width = `${bar * view.scale}px`;
  element("scale").textContent = metres(bar);
}

function moveTo(next) {
  view = { ...next, scale: Math.max(1e-5, Math.min(20, next.scale)) };
  if (!still.view) return drawStreets();
  show();
  clearTimeout(still.timer);
  still.timer = setTimeout(drawStreets, 150);
}

function fit([west, south, east, north]) {
  const scale = Math.min(size.width / (east - west + 50), size.height / (north - south + 50));
  moveTo({ x: (west + east) / 2, y: (south + north) / 2, scale: 0.92 * scale });
}

function zoomBy(factor, left = size.width / 2, top = size.height / 2) {
  const [x, y] = toMetres(left, top);
  factor = Math.min(factor, 20 / view.scale);
  moveTo({ x: x - (x - view.x) / factor, y: y - (y - view.y) / factor, scale: view.scale * factor });
}

// Look-alikes

function cosinesWith(street) {
  const cosines = new Float32Array(count).fill(1);
  data.steps.forEach((step, place) => {
    const values = components.subarray(place * count, (place + 1) * count), own = values[street];
    for (let other = 0; other < count; other++) cosines[other] -= ((values[other] - own) * step) ** 2 / 2;
  });
  return cosines;
}

function make(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const nameOf = (street) => data.names[street] || "Unnamed road";

function listItem(street, cosine, gap) {
  const facts = [data.classes[street], metres(gap), cosine.toFixed(3)].filter(Boolean).join(" · ");
  const button = make("button", "", make("span", "name", nameOf(street)), make("span", "quiet", facts));
  button.title = data.ids[street];
  button.onclick = () => centreOn(street);
  return make("li", "", button);
}

function choose(street) {
  if (!components) return inflated.then(() => choose(street));
  [chosen, alikes] = [street, []];
  element("alikes").replaceChildren();
  if (street < 0) {
    element("chosen").textContent = "Click a road on the map.";
    return show();
  }
  const cosines = cosinesWith(street), least = Number(element("away").value);
  for (const other of Uint32Array.from(cosines.keys()).sort((a, b) => cosines[b] - cosines[a])) {
    const gap = other === street ? -1 : gapBetween(street, other);
    if (gap < least) continue;
    element("alikes").append(listItem(other, cosines[other], gap));
    if (alikes.push(other) === ALIKES) break;
  }
  const facts = [data.classes[street], photos[street] && `${photos[street]} photos`, !alikes.length && "no road lies that far"];
  element("chosen").replaceChildren(
    make("b", "", nameOf(street)), ` ${facts.filter(Boolean).join(" · ")} `, make("code", "quiet", data.ids[street]),
  );
  show();
}

function centreOn(street) {
  const [x, y] = middleOf(street);
  moveTo({ x, y, scale: Math.max(view.scale, 0.3) });
}

// Controls

function colourBy(name) {
  colouring = colourings[name];
  if (name === "phrase") colouring.groups = unpack(data.phrases[element("phrase").value], Uint8Array);
  const entries = colouring.legend.map(([words, colour]) => {
    const swatch = make("i", "");
    swatch.style.background = colour ?? "";
    return make("span", "", colour ? swatch : "", words);
  });
  element("legend").replaceChildren(...entries);
  drawStreets();
}

let drag = null;
canvas.onpointerdown = (event) => {
  drag = { left: event.offsetX, top: event.offsetY, view, hasMoved: false };
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = (event) => {
  if (!drag) return;
  const right = event.offsetX - drag.left, down = event.offsetY - drag.top;
  drag.hasMoved ||= Math.hypot(right, down) > 4;
  if (drag.hasMoved) moveTo({ ...view, x: drag.view.x - right / view.scale, y: drag.view.y + down / view.scale });
};
canvas.onpointerup = (event) => {
  if (drag && !drag.hasMoved) choose(streetAt(event.offsetX, event.offsetY));
  drag = null;
};
canvas.onpointercancel = () => (drag = null);
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  zoomBy(2 ** (-Math.max(-120, Math.min(120, event.deltaY)) / 240), event.offsetX, event.offsetY);
}, { passive: false });

const wholeCity = boundsOf(0, starts[count]);
element("zoom-in").onclick = () => zoomBy(2);
element("zoom-out").onclick = () => zoomBy(0.5);
element("zoom-all").onclick = () => fit(wholeCity);
element("colouring").onchange = (event) => {
  if (event.target.id === "phrase") document.querySelector("input[value=phrase]").checked = true;
  colourBy(document.querySelector("#colouring :checked").value);
};
element("away").onchange = () => choose(chosen);
element("find").onsubmit = async (event) => {
  event.preventDefault();
  await inflated;
  const query = element("query").value.trim(), lower = query.toLowerCase();
  const street = [
    data.ids.indexOf(query),
    data.names.findIndex((name) => name.toLowerCase() === lower),
    data.names.findIndex((name) => name.toLowerCase().includes(lower)),
  ].find((found) => found >= 0);
  choose(query ? street ?? -1 : -1);
  if (chosen >= 0) centreOn(chosen);
  else if (query) element("chosen").textContent = `No street is called “${query}”.`;
};
window.onresize = () => {
  size = canvas.getBoundingClientRect();
  drawStreets();
};

fit(wholeCity);
colourBy(document.querySelector("#colouring :checked").value);
