// On a machine that draws slowly, as one without a GPU does, a moving map is drawn as a draft.
// That is coarser, and from afar it has no minor streets.
const SLOW_FRAME_MS = 35, SLOW_FRAMES = 3, MINOR_FROM_ZOOM = 12, MANY_STREETS = 10000;
let isDraft = false;

function setDraft(isOn) {
  if (isOn === isDraft) return;
  isDraft = isOn;
  // MapLibre would end the drag that is going on, unless it takes itself to be in an animation.
  const wasMoving = map._moving;
  map._moving = true;
  map.setPixelRatio(isDraft ? devicePixelRatio / 2 : null);
  map._moving = wasMoving;
  map.setPaintProperty("minor", "line-opacity", isDraft && map.getZoom() < MINOR_FROM_ZOOM && city.lines.length > MANY_STREETS ? 0 : 1);
}

function draftWhileSlow() {
  let slowFrames = 0;
  map.on("render", () => {
    // The time between two drawings would also count the pauses of a slow hand.
    const drawnAt = performance.now(), count = () => (slowFrames = performance.now() - drawnAt > SLOW_FRAME_MS ? slowFrames + 1 : 0);
    if (!isDraft) requestAnimationFrame(count);
  });
  map.on("move", () => slowFrames >= SLOW_FRAMES && setDraft(true));
  map.on("moveend", () => setDraft(false));
}
