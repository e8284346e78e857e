// Draws the streets with MapLibre. Streets of one look form one feature, which is far quicker than a feature for each.
const WIDTHS = [[/^(motorway|trunk|primary)/, 1.9], [/^(secondary|tertiary)/, 1.4], [/^(foot|path|step|cycle|track|pedestrian|service)/, 0.7], [/./, 1]];
const BACKGROUND = "#f7f7f4", NAMES_FROM_ZOOM = 15, NOTHING = { type: "FeatureCollection", features: [] };
let map, markers = [];

const lines = (coordinates, properties = {}) => ({ type: "Feature", properties, geometry: { type: "MultiLineString", coordinates } });

function width(factor, extra = 0) {
  const stops = [[8, 0.35], [11, 0.6], [13, 1.3], [15, 2.8], [18, 7]];
  return ["interpolate", ["linear"], ["zoom"], ...stops.flatMap(([zoom, pixels]) => [zoom, ["+", ["*", factor, pixels], extra * Math.min(pixels, 2)]])];
}

function boundsOf(some) {
  const bounds = [Infinity, Infinity, -Infinity, -Infinity];
  for (const line of some) {
    for (const [lon, lat] of line) {
      [bounds[0], bounds[1], bounds[2], bounds[3]] = [Math.min(bounds[0], lon), Math.min(bounds[1], lat), Math.max(bounds[2], lon), Math.max(bounds[3], lat)];
    }
  }
  return bounds;
}

/** Returns the room to leave around something that is shown whole, which on a laptop includes the legend's. */
function padding() {
  const legend = byId("colouring"), isOver = getComputedStyle(legend).position === "fixed" && byId("map").clientWidth > 750;
  return { top: 20, right: 20, bottom: 30, left: isOver ? legend.offsetWidth + 20 : 20 };
}

const showWhole = (some, options = {}) => map.fitBounds(boundsOf(some), { padding: padding(), maxZoom: 16, maxDuration: 1200, ...options });

function newMap() {
  const own = ["get", "width"], round = { "line-cap": "round", "line-join": "round" }, dashes = [1.2, 1.2];
  const line = (id, source, paint, more = {}) => ({ id, source, type: "line", paint, ...more });
  const isSolid = ["!", ["get", "isDashed"]], isMinor = ["<=", ["get", "order"], 1];
  const coloured = { "line-color": ["get", "colour"], "line-width": width(own) };
  const sources = Object.fromEntries(["streets", "removed", "chosen", "names"].map((id) => [id, { type: "geojson", data: NOTHING, maxzoom: 16, buffer: id === "streets" ? 16 : 128 }]));
  const layers = [
    line("named", "chosen", { "line-color": "#ffe98a", "line-width": width(1.5, 4) }, { layout: round, filter: ["==", ["get", "role"], "named"] }),
    line("cased", "streets", { "line-color": "#111", "line-width": width(own, 1.1) }, { filter: ["get", "isCased"] }),
    line("dashed", "streets", { ...coloured, "line-dasharray": dashes }, { filter: ["get", "isDashed"] }),
    line("minor", "streets", { ...coloured, "line-opacity-transition": { duration: 0 } }, { filter: ["all", isSolid, isMinor] }),
    line("main", "streets", coloured, { filter: ["all", isSolid, ["!", isMinor]] }),
    line("removed", "removed", { "line-color": "#c00021", "line-width": width(2, 1), "line-dasharray": dashes }),
    line("halo", "chosen", { "line-color": "#111", "line-width": 11 }, { layout: round, filter: ["==", ["get", "role"], "chosen"] }),
    line("chosen", "chosen", { "line-color": "#ffe14d", "line-width": 6 }, { layout: round, filter: ["==", ["get", "role"], "chosen"] }),
    line("alikes", "chosen", { "line-color": "#111", "line-width": 5 }, { layout: round, filter: ["==", ["get", "role"], "alike"] }),
    {
      id: "names", source: "names", type: "symbol", minzoom: NAMES_FROM_ZOOM,
      layout: { "symbol-placement": "line", "text-field": ["get", "name"], "text-font": ["sans-serif"], "text-size": 12, "text-offset": [0, -0.9] },
      paint: { "text-color": "#30353b", "text-halo-color": BACKGROUND, "text-halo-width": 1.5 },
    },
  ];
  map = new maplibregl.Map({
    container: "map", style: { version: 8, sources, layers }, bounds: boundsOf(city.lines), maxZoom: 19, maxPitch: 0,
    fitBoundsOptions: { padding: padding(), maxZoom: 16 }, dragRotate: false, attributionControl: false, fadeDuration: 0,
    locale: { "Map.Title": "Map of the roads. Arrow keys move it, plus and minus zoom, and Enter chooses the street in the middle." },
  });
  map.touchZoomRotate.disableRotation();
  map.keyboard.disableRotation();
  const whole = element("button", { id: "whole", type: "button", title: "Show the whole city", ariaLabel: "Show the whole city" }, "⌂");
  whole.onclick = () => showWhole(city.lines);
  map.addControl(new maplibregl.NavigationControl({ showCompass: false }));
  map.addControl({ onAdd: () => element("div", { className: "maplibregl-ctrl maplibregl-ctrl-group" }, whole) });
  map.addControl(new maplibregl.ScaleControl());
  map.on("moveend", drawNames);
  draftWhileSlow();
  return map.once("load");
}

async function drawStreets(column, colours) {
  const status = columns.has("status") && column.group === "Prediction" && !["status", "label"].includes(column.key) && (await valuesOf("status"));
  const [marksLabelled, marksOutside] = ["mark-labelled", "mark-outside"].map((id) => status && byId(id).checked);
  const widthOf = new Map(), looks = new Map(), isSparse = ["Change", "Survey"].includes(column.group) && !column.hasNumbers || column.key === "rank";
  city.roadsOf.forEach((roads, street) => {
    const kind = city.classOf(roads[0]) ?? "?", colour = colours[street], isFaint = [NO_VALUE, column.faint].includes(colour);
    if (!widthOf.has(kind)) widthOf.set(kind, WIDTHS.find(([pattern]) => pattern.test(kind))?.[1] ?? 1);
    const isCased = marksLabelled && roads.some((road) => status(road) === "labelled");
    const isDashed = marksOutside && !isCased && roads.some((road) => status(road) === "outside");
    // The few streets that a survey or a change is about must show at the scale of the whole city.
    const size = isSparse && !isFaint ? 4 : widthOf.get(kind), key = `${colour} ${size} ${isCased} ${isDashed}`;
    if (!looks.has(key)) looks.set(key, lines([], { colour, width: size, isCased, isDashed, order: size - 10 * isFaint }));
    looks.get(key).geometry.coordinates.push(city.lines[street]);
  });
  byId("marks").hidden = !status;
  const features = [...looks.values()].sort((a, b) => a.properties.order - b.properties.order);
  map.getSource("streets").setData({ type: "FeatureCollection", features });
  map.getSource("removed").setData(data.removed && column.group === "Change" ? lines(await unpackLines(data.removed)) : NOTHING);
}

/** Labels the streets in view. The segments of one name are chained first, since a block is too short for most names. */
function drawNames() {
  if (map.getZoom() < NAMES_FROM_ZOOM) return;
  const bounds = map.getBounds(), chains = new Map();
  city.lines.forEach((line, street) => {
    const name = city.nameOf(city.roadsOf[street][0]);
    if (name === null || !(bounds.contains(line[0]) || bounds.contains(line.at(-1)))) return;
    let chain = line;
    const rest = (chains.get(name) ?? []).filter((other) => {
      for (const one of [chain, chain.toReversed()]) {
        const next = [other, other.toReversed()].find((two) => two[0].join() === one.at(-1).join());
        if (next) return !(chain = [...one, ...next.slice(1)]);
      }
      return true;
    });
    chains.set(name, [...rest, chain]);
  });
  map.getSource("names").setData({ type: "FeatureCollection", features: [...chains].map(([name, some]) => lines(some, { name })) });
}

function drawChoice(road, alikes) {
  const name = road === null ? null : city.nameOf(road);
  const named = name === null ? [] : city.lines.filter((_, street) => city.nameOf(city.roadsOf[street][0]) === name);
  const parts = { named, alike: alikes.map((one) => lineOf(one.road)), chosen: road === null ? [] : [lineOf(road)] };
  const features = Object.entries(parts).filter(([, some]) => some.length).map(([role, some]) => lines(some, { role }));
  map.getSource("chosen").setData({ type: "FeatureCollection", features });
  markers.forEach((marker) => marker.remove());
  markers = parts.alike.map((line, place) => {
    const number = element("div", { className: "number", ariaHidden: "true" }, place + 1);
    return new maplibregl.Marker({ element: number, offset: [0, -14] }).setLngLat(middleOf(line)).addTo(map);
  });
}

/** Returns the first road of the street that is nearest to a point of the screen, or null if none is within `pixels`. */
function roadAt(point, pixels) {
  const place = map.unproject(point), reach = place.distanceTo(map.unproject([point.x + pixels, point.y]));
  const middle = city.lines[0][0][0], lon = place.lng - 360 * Math.round((place.lng - middle) / 360);
  let [nearest, least] = [null, reach];
  city.lines.forEach((line, street) => {
    const metres = metresToLine([lon, place.lat], line);
    if (metres < least) [nearest, least] = [city.roadsOf[street][0], metres];
  });
  return nearest;
}

function showBaseMap(isOn) {
  byId("base-note").textContent = "";
  if (!isOn) return map.removeLayer("base").removeSource("base");
  map.addSource("base", { type: "raster", tiles: [data.tiles], tileSize: 256, maxzoom: 19 });
  map.addLayer({ id: "base", source: "base", type: "raster", paint: { "raster-saturation": -1, "raster-opacity": 0.55 } }, "named");
  if (data.tiles.includes("openstreetmap.org")) byId("base-note").textContent = "Base map © OpenStreetMap contributors.";
}
