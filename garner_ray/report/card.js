// A street's card: its values, the reasons for its prediction, its photos and its look-alikes.
const UNNAMED_TERMS = { from_other_inputs: "Other inputs", from_nearby_labels: "Labels nearby", from_embedding: "The embedding", from_other_city: "The other city" };
const COMPASS = ["north", "northeast", "east", "southeast", "south", "southwest", "west", "northwest"];
let photoIndex;

function directionOf(road) {
  const line = lineOf(road), isFirst = city.roadsOf[city.streetOf[road]][0] === road;
  const [from, to] = isFirst ? [line[0], line.at(-1)] : [line.at(-1), line[0]];
  const turns = Math.atan2((to[0] - from[0]) * Math.cos((from[1] * Math.PI) / 180), to[1] - from[1]) / (2 * Math.PI);
  return from.join() === to.join() ? (isFirst ? "one way round" : "the other way") : `going ${COMPASS[Math.round(8 * turns + 8) % 8]}`;
}

/** Resolves to the table's parts. It has a cell for each direction only where they differ. */
async function valueTable(roads, shown) {
  const body = element("tbody");
  let anyDiffer = false;
  for (const column of shown) {
    const values = roads.map(await valuesOf(column.key));
    if (values.every((value) => value === null)) continue;
    const texts = values.map((value) => valueText(column, value)), differs = new Set(texts).size > 1;
    const cells = differs ? texts.map((text) => element("td", {}, text)) : [element("td", { colSpan: roads.length }, texts[0])];
    body.appendChild(element("tr", {}, element("th", { scope: "row" }, column.title), ...cells)).dataset.key = column.key;
    anyDiffer ||= differs;
  }
  const headings = roads.map((road) => element("th", { scope: "col", title: city.ids[road] }, directionOf(road)));
  return [anyDiffer ? element("thead", {}, element("tr", {}, element("th"), ...headings)) : "", body];
}

/** Returns the columns for the top of the card, and the user's own, which may be many and so are folded away. */
function cardColumns(colouring) {
  const isOnTop = (column) => column.isOnCard || (column === colouring && !["embedding", "reason_1"].includes(column.key));
  return [data.columns.filter(isOnTop), data.columns.filter((column) => column.group === "Your columns" && !isOnTop(column))];
}

async function reasons(roads) {
  if (!columns.has("covered")) return [];
  const read = async (key, road) => (columns.has(key) ? (await valuesOf(key))(road) : null), road = roads[0];
  const signed = (value) => `${value > 0 ? "+" : ""}${numberText(value)} ${columns.get("from_embedding").unit}`.trim();
  const table = element("table");
  for (let rank = 1; columns.has(`reason_${rank}`); rank++) {
    const [name, value, effect] = await Promise.all(["reason", "value", "effect"].map((key) => read(`${key}_${rank}`, road)));
    if (name !== null) table.append(element("tr", {}, element("td", {}, value ? `${name}: ${value}` : name), element("td", {}, signed(effect))));
  }
  for (const [key, title] of Object.entries(UNNAMED_TERMS)) {
    const effect = await read(key, road);
    if (effect) table.append(element("tr", { className: "quiet" }, element("td", {}, title), element("td", {}, signed(effect))));
  }
  const baseline = `From a start of ${valueText(columns.get("baseline"), await read("baseline", road))}.`;
  const covered = `Named inputs cover ${Math.round(100 * (await read("covered", road)))}% of the blend.`;
  const note = element("p", { className: "quiet" }, columns.get("prediction").hasNumbers ? baseline : "Effects are on the class's score.", ` ${covered}`);
  const like = await read("like", road), other = roads[1];
  if (like !== null) {
    const label = valueText(columns.get("label"), await read("label", like));
    note.append(" The most similar labelled street is ", element("button", { onclick: () => choose(like, { moves: true }) }, titleOf(like)), `, whose label is ${label}.`);
  }
  if (other !== undefined) note.append(" ", element("button", { onclick: () => choose(other) }, `See the reasons ${directionOf(other)}`), ".");
  return [element("h3", {}, other === undefined ? "Why" : `Why, ${directionOf(road)}`), table, note];
}

async function photos(street) {
  const index = await (photoIndex ??= unpackJson(data.photos.index));
  const figures = (index.streets[street] ?? []).map((number) => {
    const source = `data:image/webp;base64,${data.photos.thumbnails[number]}`;
    const picture = element("img", { src: source, alt: `Photo ${index.ids[number]}`, title: index.ids[number] });
    return element("figure", {}, picture, element("figcaption", {}, index.credits[number]));
  });
  if (figures.length) return [element("h3", {}, "Photos"), element("div", {}, ...figures)];
  const hasSome = columns.has("photos") && (await valuesOf("photos"))(city.roadsOf[street][0]);
  return hasSome ? [element("p", { className: "quiet" }, `No photo of this street is in the page. ${data.photos.note}`)] : [];
}

async function lookAlikeItems(road, found) {
  const items = [];
  for (const { road: other, cosine, metres } of found) {
    const alike = await agreement(road, other), away = metres < 950 ? `${Math.round(metres / 10) * 10} m` : `${(metres / 1000).toFixed(1)} km`;
    const button = element(
      "button",
      { title: city.ids[other], onclick: () => choose(other, { moves: true }) },
      element("span", { className: "number" }, items.length + 1),
      element("span", { className: "name" }, titleOf(other)),
      element("span", { className: "quiet" }, `${cosine.toFixed(2)} alike, ${away}`),
      element("span", { className: "why quiet" }, alike.length ? `Both: ${alike.join("; ")}` : "Alike overall, with no marked trait in common"),
    );
    items.push(element("li", {}, button));
  }
  return items.length ? items : [element("li", { className: "quiet" }, "No other place lies that far away.")];
}
