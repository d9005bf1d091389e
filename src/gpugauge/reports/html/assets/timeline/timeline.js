// The timeline: what is in view, marked and selected, and everything that follows from it.

const SHORTEST_VIEW_NS = 20;
const HOVER_SLACK_PIXELS = 3;
// A slice that is gone to is zoomed in on if it is thinner than this, and then takes this share of the view.
const THINNEST_GONE_TO_PIXELS = 3;
const SHARE_OF_GONE_TO = 1 / 12;

class Timeline {
  constructor(tracks) {
    this.tracks = tracks;
    this.canvas = document.querySelector("#plot canvas");
    this.colours = new Colours(tracks);
    this.firstMode = this.colours.bestMode();
    this.lanes = new Lanes(tracks, (fields) => this.change(fields));
    this.painter = new Painter(this.canvas, tracks, this.lanes);
    this.view = { from: tracks.from, to: tracks.to, marks: null, hovered: null, selection: null };
    this.pointer = null;
    byId("colour-by").append(...this.colours.modes().map((mode) => element("option", {}, mode)));
    byId("colour-by").parentNode.hidden = !tracks.tables.length;
    listenToPointer(this, this.canvas);
    listenToKeysAndButtons(this);
    this.lanes.box.addEventListener("scroll", () => this.repaint());
    new ResizeObserver(() => this.repaint()).observe(this.lanes.box);
    addEventListener("themechange", () => this.repaint());
    addEventListener("beforeprint", () => this.paint());
    addEventListener("addresschange", () => this.restore());
  }

  /** Takes the whole view from the address. */
  restore() {
    const { tracks, view } = this;
    const [from, to] = address.numbers("view").map((time) => time - tracks.origin);
    const isLink = to === undefined;
    if (isLink && address.get("collective")) address.set({ only: 1 });
    this.arrange();
    view.selection = selectionInAddress(tracks);
    this.setView(...(isLink ? tracks.firstView : [from, to]));
    if (isLink) this.goToLinked();
    const lane =
      view.selection?.slice?.lane ?? view.selection?.gap?.track.lanes[0] ?? view.marks.longest?.lane;
    // A lane that the user has hidden stays so, unless a link leads to it.
    if (lane && (isLink || this.lanes.y(lane.track, lane.depth) !== undefined)) {
      this.lanes.scrollTo(lane.track, lane.depth);
    }
    this.showSelection();
  }

  /** A link gives no view. Its times are fitted, and without any the longest slice that it marks is selected. */
  goToLinked() {
    const { longest, chosen } = this.view.marks;
    if (this.view.selection) this.fitSelection();
    else if (longest && ["work", "scope", "line", "module", "collective"].some(address.get)) {
      const selection = sliceSelection(this.tracks, longest);
      if (chosen) this.fit(smallest(chosen.map(startOf)), largest(chosen.map(endOf)));
      else this.zoomTo(selection);
      this.view.selection = selection;
      address.set(selectionFields(selection, this.tracks.origin));
    }
  }

  /** Takes colours, marks and lanes from the address. */
  arrange() {
    const { colours, view } = this;
    colours.choose(colours.modes().includes(address.get("colour")) ? address.get("colour") : this.firstMode);
    byId("colour-by").value = colours.mode;
    byId("highlight").value = address.get("find") ?? "";
    const marked = JSON.stringify([colours.mode, ...MARK_KEYS.map(address.get)]);
    if (marked !== this.marked) [this.marked, view.marks] = [marked, new Marks(this.tracks, colours)];
    colours.showLegend((value) => this.mark({ legend: value, colour: colours.mode }));
    this.lanes.arrange(view.marks);
    this.repaint();
  }

  /** Makes a change that the user asked for to colours, marks or lanes. */
  change(fields) {
    address.set({ show: "timeline", ...fields });
    this.arrange();
    this.showSelection();
  }

  mark(fields) {
    this.change({ ...cleared(MARK_KEYS), ...fields });
  }

  select(selection) {
    this.view.selection = selection;
    address.set({ show: "timeline", ...selectionFields(selection, this.tracks.origin) });
    this.noteView();
    this.showSelection();
  }

  showSelection() {
    const { marks, selection } = this.view;
    byId("matches").textContent = [shortened(marks.subject(this.colours)), marks.status(selection?.slice)]
      .filter(Boolean)
      .join(": ");
    byId("matches").title = [...marks.byTable]
      .map(([table, found]) => `${headingOf(table)}: ${count(found)}`)
      .join(", ");
    byId("stepping").hidden = !marks.active;
    showPanel(this);
    this.repaint();
  }

  step(direction) {
    this.goTo(this.view.marks.next(this.view.selection?.slice, direction));
  }

  goTo(slice) {
    if (slice) this.reveal(sliceSelection(this.tracks, slice));
  }

  /** Selects a slice or a gap, and moves or zooms no more than it takes to show it. */
  reveal(selection) {
    if (!selection) return;
    const [{ start, end, slice, gap }, { from, to }] = [selection, this.view];
    this.pointer = null;
    // An instant, such as a launch, is no wider for any zoom.
    const isThin =
      end > start && ((end - start) * this.canvas.clientWidth) / (to - from) < THINNEST_GONE_TO_PIXELS;
    if (isThin) this.zoomTo(selection);
    else if (end - start > to - from) this.fit(start, end);
    else if (start < from || end > to) this.centre(selection, to - from);
    this.lanes.scrollTo(slice?.lane.track ?? gap.track, slice?.lane.depth);
    this.select(selection);
  }

  zoomTo(selection) {
    const aroundAnInstant = (this.view.to - this.view.from) * SHARE_OF_GONE_TO;
    this.centre(selection, (selection.end - selection.start) / SHARE_OF_GONE_TO || aroundAnInstant);
  }

  centre({ start, end }, span) {
    this.show((start + end - span) / 2, (start + end + span) / 2);
  }

  fit(start, end) {
    this.show(start - (end - start) / 4, end + (end - start) / 4);
  }

  fitSelection() {
    const { selection } = this.view;
    if (selection && selection.end > selection.start) this.fit(selection.start, selection.end);
    else if (selection) this.zoomTo(selection);
  }

  /** What stays in its place is the pointer, or else a selection in view, or else the middle. */
  zoom(factor) {
    const { from, to, selection } = this.view;
    const selected = selection ? (selection.start + selection.end) / 2 : NaN;
    const middle = selected >= from && selected <= to ? selected : (from + to) / 2;
    const anchor = this.pointer ? this.timeAtPointer() : middle;
    const span = Math.max((to - from) * factor, SHORTEST_VIEW_NS);
    const left = anchor - ((anchor - from) / (to - from)) * span;
    this.show(left, left + span);
  }

  move(widths) {
    const { from, to } = this.view;
    this.show(from + widths * (to - from), to + widths * (to - from));
  }

  show(from, to) {
    this.setView(from, to);
    this.noteView();
  }

  setView(from, to) {
    const { tracks, view } = this;
    const span = Math.min(Math.max(to - from, SHORTEST_VIEW_NS), tracks.to - tracks.from);
    view.from = clamp(from, tracks.from, tracks.to - span);
    view.to = view.from + span;
    this.repaint();
  }

  noteView() {
    address.set({
      view: [this.view.from, this.view.to].map((time) => Math.round(time) + this.tracks.origin),
    });
  }

  /** Null when the pointer has left. */
  point(event) {
    const { left, top } = this.canvas.getBoundingClientRect();
    this.pointer = event && { x: event.clientX - left, y: event.clientY - top, event };
    if (!event) hideTooltip();
    if (this.hover()) this.repaint();
  }

  timeAtPointer() {
    const { from, to } = this.view;
    return from + clamp(this.pointer.x / this.canvas.clientWidth, 0, 1) * (to - from);
  }

  selectionAtPointer() {
    const { track } = this.lanes.at(this.pointer.y);
    if (this.view.hovered) return sliceSelection(this.tracks, this.view.hovered);
    return track ? gapSelection(this.tracks, track, this.timeAtPointer()) : null;
  }

  /** Finds what is under the pointer now, and shows its tooltip. True if that is another slice than before. */
  hover() {
    const { view, pointer } = this;
    const { track, lane } = pointer ? this.lanes.at(pointer.y) : {};
    const before = view.hovered;
    const slack = (HOVER_SLACK_PIXELS * (view.to - view.from)) / this.canvas.clientWidth;
    const slice = (view.hovered = lane ? sliceAt(lane, this.timeAtPointer(), slack) : null);
    const reading = track?.curve ? readingAt(track.curve, this.timeAtPointer()) : -1;
    const tell = (title, facts) =>
      showTooltip(pointer.event.clientX, pointer.event.clientY, element("b", {}, title), factList(facts));
    if (slice) tell(sliceTitle(slice), sliceFacts(slice, this.tracks.origin));
    else if (reading >= 0) {
      const at = moment(this.tracks.origin + track.curve.times[reading], 1);
      tell(`${track.name}: ${readingText(track, track.curve.values[reading])}`, [["Read at", at]]);
    } else if (pointer || before) hideTooltip();
    return slice?.at !== before?.at || slice?.lane !== before?.lane;
  }

  repaint() {
    this.waiting ??= requestAnimationFrame(() => {
      this.waiting = null;
      this.paint();
    });
  }

  paint() {
    const { view, tracks } = this;
    if (!view.marks || !this.canvas.clientWidth) return;
    this.hover();
    this.painter.paint(view);
    const span = view.to - view.from;
    // Rounded outwards, so that the options cover all that is in view.
    const step = 10 ** Math.max(0, Math.floor(Math.log10(span / 1000)));
    const option = (round, time) =>
      moment(round((tracks.origin + time) / step) * step, step).replace(" ", "");
    const options = `--from ${option(Math.floor, view.from)} --to ${option(Math.ceil, view.to)}`;
    byId("window").textContent = options.replaceAll("µ", "u");
    byId("in-view").textContent = `${duration(span)} in view:`;
  }
}
