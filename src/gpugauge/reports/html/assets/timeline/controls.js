// What the mouse, the keys and the buttons do to the timeline.

// A pointer that moves less than this while it is down makes a click.
const CLICK_PIXELS = 4;

function listenToPointer(timeline, canvas) {
  let drag = null;
  canvas.addEventListener("wheel", (event) => {
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    const sideways = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
    // A pinch comes with Ctrl too. The wheel alone scrolls the lanes and the page.
    const zooms = event.ctrlKey || event.metaKey;
    if (!zooms && !sideways) return;
    event.preventDefault();
    timeline.point(event);
    if (zooms) timeline.zoom(Math.exp(clamp(pixels * event.deltaY, -400, 400) / 300));
    else timeline.move((pixels * (event.deltaX || event.deltaY)) / canvas.clientWidth);
  });
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    timeline.point(event);
    const measures = event.shiftKey || timeline.pointer.y < RULER_HEIGHT;
    drag = { last: event, moved: false, measuredFrom: measures ? timeline.timeAtPointer() : null };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    timeline.point(event);
    if (!drag) return;
    const [across, down] = [drag.last.clientX - event.clientX, drag.last.clientY - event.clientY];
    if (!(drag.moved ||= Math.hypot(across, down) >= CLICK_PIXELS)) return;
    drag.last = event;
    if (drag.measuredFrom !== null) {
      timeline.view.selection = rangeSelection(drag.measuredFrom, timeline.timeAtPointer());
      timeline.repaint();
    } else {
      timeline.move(across / canvas.clientWidth);
      byId("lanes").scrollTop += down;
    }
  });
  canvas.addEventListener("pointerup", () => {
    if (drag && !drag.moved) timeline.select(timeline.selectionAtPointer());
    else if (drag && drag.measuredFrom !== null) timeline.select(timeline.view.selection);
  });
  canvas.addEventListener("lostpointercapture", () => (drag = null));
  canvas.addEventListener("pointerleave", () => timeline.point(null));
  canvas.addEventListener("dblclick", () => timeline.fitSelection());
  addEventListener("scroll", () => timeline.pointer && timeline.point(null));
}

function listenToKeysAndButtons(timeline) {
  const arrow = (across, down) => (event) => {
    if (event.shiftKey && across) timeline.select(widened(timeline, across));
    else timeline.goTo(neighbour(timeline, across, down));
  };
  // These work wherever in the timeline's card the pointer or the focus is.
  const keys = {
    w: () => timeline.zoom(0.5),
    s: () => timeline.zoom(2),
    a: () => timeline.move(-0.15),
    d: () => timeline.move(0.15),
    0: () => timeline.show(-Infinity, Infinity),
    f: () => timeline.fitSelection(),
    g: () => timeline.reveal(nextGap(timeline)),
    n: () => timeline.step(1),
    p: () => timeline.step(-1),
    escape: () => (timeline.view.selection ? timeline.select(null) : timeline.mark({})),
  };
  // These have their usual meaning unless the canvas has the focus.
  const canvasKeys = {
    arrowleft: arrow(-1, 0),
    arrowright: arrow(1, 0),
    arrowup: arrow(0, -1),
    arrowdown: arrow(0, 1),
    enter: keys.f,
  };
  addEventListener("keydown", (event) => {
    const busy =
      event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input[type=search], select");
    const name = event.key.toLowerCase();
    const action = keys[name] ?? (event.target === timeline.canvas && canvasKeys[name]);
    if (busy || !action || !byId("timeline").matches(":hover, :focus-within")) return;
    event.preventDefault();
    action(event);
  });
  const buttons = {
    "zoom-in": keys.w,
    "zoom-out": keys.s,
    "zoom-reset": keys[0],
    "next-match": keys.n,
    "previous-match": keys.p,
  };
  for (const [id, action] of Object.entries(buttons)) byId(id).addEventListener("click", action);
  byId("clear-marks").addEventListener("click", () => timeline.mark({}));
  byId("colour-by").addEventListener("change", (event) =>
    timeline.change({ colour: event.target.value, legend: null }),
  );
  byId("highlight").addEventListener("input", (event) => timeline.mark({ find: event.target.value || null }));
  byId("highlight").addEventListener(
    "keydown",
    (event) => event.key === "Enter" && timeline.step(event.shiftKey ? -1 : 1),
  );
}
