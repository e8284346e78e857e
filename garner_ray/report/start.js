// Holds what is chosen, keeps it in the address, and joins the controls to it.
const state = { road: null, colouring: null };
// Each counts its calls, so that a slow one does not draw over a later one.
const calls = { choose: 0, colour: 0 };

function writeAddress() {
  const { lng, lat } = map.getCenter(), view = `${map.getZoom().toFixed(2)}/${lat.toFixed(6)}/${lng.toFixed(6)}`;
  const parts = new URLSearchParams({ colour: state.colouring.key, ...(state.road === null ? {} : { road: city.ids[state.road] }) });
  if (byId("away").value !== "0") parts.set("away", byId("away").value);
  // A page within a notebook has no address of its own.
  if (location.protocol !== "about:") history.replaceState(null, "", `#map=${view}&${parts}`);
}

async function followAddress() {
  const parts = new URLSearchParams(location.hash.slice(1)), [zoom, lat, lon] = (parts.get("map") ?? "").split("/").map(Number);
  const road = city.ids.indexOf(parts.get("road")), hasView = Math.abs(lat) <= 90 && Number.isFinite(zoom + lon);
  byId("away").selectedIndex = Math.max(0, [...byId("away").options].findIndex((one) => one.value === parts.get("away")));
  const coloured = colourBy(columns.get(parts.get("colour"))?.group ? parts.get("colour") : data.first);
  if (hasView) map.jumpTo({ zoom, center: [lon, lat] });
  await Promise.all([coloured, choose(road < 0 ? null : road, { moves: !hasView, takesFocus: false })]);
}

async function colourBy(key) {
  const column = (state.colouring = columns.get(key)), call = ++calls.colour, colours = await streetColours(column);
  if (call !== calls.colour) return;
  byId("colour").value = key;
  await Promise.all([drawStreets(column, colours), drawLegend(column, colours.includes(NO_VALUE))]);
  writeAddress();
}

/** Opens a road's card, or closes the card if `road` is null. */
async function choose(road, { moves = false, takesFocus = true } = {}) {
  const call = ++calls.choose, card = byId("card");
  state.road = road;
  drawChoice(road, []);
  writeAddress();
  if (road === null) return (card.hidden = true);
  if (moves) showWhole([lineOf(road)], { maxZoom: Math.max(map.getZoom(), 15.2) });
  card.ariaBusy = "true";
  const roads = [road, ...city.roadsOf[city.streetOf[road]].filter((other) => other !== road)];
  const [top, own] = cardColumns(state.colouring);
  const parts = await Promise.all([valueTable(roads, top), valueTable(roads, own), reasons(roads), photos(city.streetOf[road])]);
  if (call !== calls.choose) return;
  byId("street").textContent = titleOf(road);
  byId("road-id").replaceChildren(...roads.flatMap((one, at) => [at ? " and " : "", element("code", {}, city.ids[one])]));
  ["values", "own-values", "reasons", "photos"].forEach((id, at) => byId(id).replaceChildren(...parts[at]));
  byId("own").hidden = !own.length;
  byId("alikes").replaceChildren();
  card.hidden = false;
  if (takesFocus) {
    byId("street").focus({ preventScroll: true });
    const panel = card.parentElement, isBelowMap = panel.offsetTop > 0;
    panel.scrollTop = isBelowMap ? card.offsetTop - panel.offsetTop : 0;
  }
  const alikes = await lookAlikes(road, Number(byId("away").value)), items = await lookAlikeItems(road, alikes);
  if (call !== calls.choose) return;
  byId("alikes").replaceChildren(...items);
  drawChoice(road, alikes);
  card.ariaBusy = "false";
}

function listen() {
  const refresh = () => choose(state.road, { takesFocus: false }), canvas = map.getCanvas();
  map.on("click", (event) => choose(roadAt(event.point, matchMedia("(pointer: coarse)").matches ? 22 : 10)));
  map.on("moveend", writeAddress);
  map.on("error", (event) => {
    if (event.sourceId === "base") byId("base-note").textContent = "The base map cannot be reached.";
    else console.error(event.error);
  });
  canvas.onkeydown = (event) => event.key === "Enter" && choose(roadAt(map.project(map.getCenter()), 200));
  byId("close").onclick = () => (choose(null), canvas.focus());
  byId("card").onkeydown = (event) => event.key === "Escape" && byId("close").click();
  byId("colour").onchange = (event) => colourBy(event.target.value).then(refresh);
  byId("marks").onchange = () => colourBy(state.colouring.key);
  byId("away").onchange = refresh;
  byId("base-map").onchange = (event) => showBaseMap(event.target.checked);
  byId("query").oninput = listFound;
  byId("find").onkeydown = moveAmongFound;
  addEventListener("hashchange", followAddress);
}

async function start() {
  byId("find").onsubmit = (event) => (event.preventDefault(), byId("found").querySelector("button")?.click());
  byId("base-map").checked = false; // Some browsers restore a box after a reload.
  listColourings();
  await loadCity();
  await newMap();
  listen();
  // Where most streets have labels, their outlines would hide the colours.
  if (columns.has("status")) {
    const status = await valuesOf("status");
    byId("mark-labelled").checked = city.ids.filter((_, road) => status(road) === "labelled").length < city.ids.length / 3;
  }
  await followAddress();
  listFound();
  map.triggerRepaint(); // The map may be idle already, and would not say so again.
  await map.once("idle");
  byId("loading").hidden = true;
}

start().catch((error) => {
  byId("loading").textContent = "The map cannot be drawn. It needs a browser of 2024 or later, with WebGL.";
  throw error;
});
