// Draws the part of the timeline that is in view.

const TICK_SPACING = 110;
const FRAME_SHADES = [0.35, 0.6];
const UNMARKED_SHADE = 0.22;
const LABEL_INK = "#141a26";
// A run of this many slices that lies within one pixel is drawn from its summary.
const RUN = 64;

/** The opacity of what is busy for this share of its width. Even the least work stays visible. */
const strengthOf = (share) => 0.45 + 0.55 * Math.min(1, share);

class Painter {
  constructor(canvas, tracks, lanes) {
    Object.assign(this, { canvas, tracks, lanes, pen: canvas.getContext("2d") });
  }

  /** `view` has `from` and `to`, the `marks`, the `hovered` slice and the `selection`. */
  paint(view) {
    const { canvas, pen, lanes } = this;
    const [width, height] = [canvas.clientWidth, lanes.box.clientHeight];
    canvas.style.height = `${height}px`;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    if (view.marks !== this.view?.marks) this.runs = new Map();
    Object.assign(this, { view: { ...view }, width, height, scale: width / (view.to - view.from) });
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${theme.font}`;
    pen.textBaseline = "middle";

    const ticks = this.ticks();
    this.paintTracks(ticks, false, height);
    this.paintTracks(ticks, true, lanes.pinnedHeight);
    if (view.hovered) this.paintOutline(view.hovered, 1);
    this.paintRuler(ticks);
    if (view.selection) this.paintSelection(view.selection);
  }

  /** The pinned tracks or the others, on a clean ground of this height. */
  paintTracks(ticks, pinned, height) {
    const { lanes, width } = this;
    this.box(theme.card, 0, 0, width, height);
    for (const { x } of ticks) this.box(theme.rule, x, 0, 1, height, 0.7);
    if (!pinned)
      for (const top of lanes.bands) this.box(theme.band, 0, top - lanes.box.scrollTop, width, GROUP_HEIGHT);
    for (const track of lanes.shown.filter((one) => one.pinned === pinned)) {
      const top = lanes.y(track);
      if (top + track.height < 0 || top > height) continue;
      this.box(theme.rule, 0, top + track.height - 1, width, 1);
      if (track.curve) this.paintCurve(track);
      for (const lane of track.shownLanes) this.paintLane(lane);
    }
  }

  x(time) {
    return clamp((time - this.view.from) * this.scale, -2, this.width + 2);
  }

  box(colour, x, y, width, height, alpha = 1) {
    this.pen.globalAlpha = alpha;
    this.pen.fillStyle = colour;
    this.pen.fillRect(x, y, width, height);
    this.pen.globalAlpha = 1;
  }

  ticks() {
    const rough = Math.max(1, TICK_SPACING / this.scale);
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    const [from, to] = [this.view.from, this.view.to].map((time) => time + this.tracks.origin);
    const unit = timeUnit(Math.max(-from, to));
    const first = Math.ceil(from / step);
    return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, at) => {
      const time = (first + at) * step;
      return { x: Math.round((time - from) * this.scale), label: moment(time, step, unit) };
    });
  }

  paintRuler(ticks) {
    this.box(theme.card, 0, 0, this.width, RULER_HEIGHT);
    for (const { x, label } of ticks) {
      this.box(theme.neutral, x, 8, 1, RULER_HEIGHT - 8);
      this.pen.fillStyle = theme.faint;
      if (x + 5 + this.pen.measureText(label).width < this.width)
        this.pen.fillText(label, x + 5, RULER_HEIGHT / 2 + 1);
    }
  }

  /** Each reading holds until the next. A pixel shows the highest of its readings. */
  paintCurve(track) {
    const { curve, laneHeight } = track;
    const bottom = this.lanes.y(track, 0) + laneHeight;
    let at = Math.max(0, readingAt(curve, this.view.from));
    while (at < curve.times.length && curve.times[at] <= this.view.to) {
      const left = Math.floor(this.x(curve.times[at]));
      let value = curve.values[at];
      for (at++; Math.floor(this.x(curve.times[at])) === left; at++)
        value = Math.max(value, curve.values[at]);
      const width = at < curve.times.length ? Math.floor(this.x(curve.times[at])) - left : 2;
      const height = ((laneHeight - 1) * (value - curve.low)) / (curve.high - curve.low || 1);
      this.box(theme.first, left, bottom - height - 1, width, height + 1, 0.5);
    }
    const label = `${curve.texts ? "" : "up to "}${readingText(track, curve.high)}`;
    this.box(theme.card, 0, bottom - 15, this.pen.measureText(label).width + 8, 14, 0.85);
    this.pen.fillStyle = theme.ink;
    this.pen.fillText(label, 4, bottom - 8);
  }

  /** For each run of a lane's slices: their time together, and the one that gives the colour. */
  runsOf(lane, weightOf) {
    if (!this.runs.has(lane)) {
      const runs = [];
      for (let first = lane.first; first + RUN <= lane.stop; first += RUN) {
        const run = { busy: 0, weight: -1, at: first };
        for (let at = first; at < first + RUN; at++) {
          run.busy += lane.table.busyNs(at);
          if (weightOf(at) > run.weight) [run.weight, run.at] = [weightOf(at), at];
        }
        runs.push(run);
      }
      this.runs.set(lane, runs);
    }
    return this.runs.get(lane);
  }

  /**
   * Slices thinner than a pixel share it: a marked one or the longest gives the colour, and all the strength.
   */
  paintLane(lane) {
    const { table } = lane;
    const {
      scale,
      view: { from, to, marks },
    } = this;
    const { start, end, reach } = table;
    this.isMarked = marks.testFor(lane);
    this.laneTop = this.lanes.y(lane.track, lane.depth);
    const weightOf = (at) => end[at] - start[at] + (this.isMarked?.(at) ? this.tracks.to : 0);
    const [first, stop] = slicesBetween(lane, from, to);
    const runs = stop - first > (RUN * this.width) / 4 ? this.runsOf(lane, weightOf) : [];
    let [pixel, busy, shown, weight] = [NaN, 0, 0, -1];
    const flush = () =>
      weight >= 0 && this.paintSlice(lane, shown, pixel, 1, busy ? strengthOf(busy * scale) : 1);
    for (let at = first; at < stop; at++) {
      const last = table.name === "stack_samples" ? this.lastAlike(table, at, stop) : at;
      const width = (end[last] - start[at]) * scale;
      if (width >= 1.5) {
        this.paintWide(lane, at, end[last], last > at ? 1 : strengthOf((table.busyNs(at) * scale) / width));
        at = last;
        continue;
      }
      const own = Math.floor((start[at] - from) * scale);
      if (own !== pixel) {
        flush();
        [pixel, busy, weight] = [own, 0, -1];
      }
      const run = (at - lane.first) % RUN === 0 && runs[(at - lane.first) / RUN];
      if (run && (reach[at + RUN - 1] - from) * scale < own + 1) {
        busy += run.busy;
        if (run.weight > weight) [shown, weight] = [run.at, run.weight];
        at += RUN - 1;
      } else {
        busy += table.busyNs(at);
        if (weightOf(at) > weight) [shown, weight] = [at, weightOf(at)];
      }
    }
    flush();
  }

  /** Samples that follow one another on one line of the user's code are drawn as one. */
  lastAlike(table, first, stop) {
    const isAlike = (at) =>
      (table.start[at] - table.end[at - 1]) * this.scale < 1 &&
      table.nameCodes[table.description[at]] === table.nameCodes[table.description[first]] &&
      this.isMarked?.(at) === this.isMarked?.(first) &&
      !table.isBlock(at);
    let last = first;
    while (last + 1 < stop && !table.isBlock(first) && isAlike(last + 1)) last++;
    return last;
  }

  paintWide(lane, at, end, strength) {
    const left = Math.round(this.x(lane.table.start[at]));
    const width = Math.max(1, Math.round(this.x(end)) - left);
    // A sliver of background tells neighbours apart.
    const coloured = this.paintSlice(lane, at, left, width > 4 ? width - 1 : width, strength);
    const visible = Math.min(left + width, this.width) - Math.max(left, 0);
    if (visible < NARROWEST_LABELLED) return;
    this.pen.fillStyle = coloured ? LABEL_INK : theme.ink;
    const label = this.fitted(sliceLabel({ lane, at }), visible - 8);
    this.pen.fillText(label, Math.max(left, 0) + 4, this.laneTop + lane.track.laneHeight / 2);
  }

  /** Whether it got a full colour, on which text must be dark. */
  paintSlice({ table, track }, at, left, width, strength) {
    const marked = this.isMarked?.(at);
    const colour = table.colours[table.description[at]] ?? (marked ? PALETTE[0] : undefined);
    let shade = this.view.marks.total && !marked ? UNMARKED_SHADE * (colour ? 1 : 2) : 1;
    // Frames are paler than work, and take turns in two shades since they leave no gaps.
    if (table.name === "frames" && colour !== PALETTE[9]) shade = FRAME_SHADES[at % 2];
    this.box(
      colour ?? theme.neutral,
      left,
      this.laneTop,
      width,
      track.laneHeight - 1,
      marked && width === 1 ? 1 : strength * shade,
    );
    return colour && shade === 1;
  }

  fitted(text, room) {
    const fits = (candidate) => this.pen.measureText(candidate).width <= room;
    if (fits(text)) return text;
    const tooLong = firstIndex(0, text.length, (length) => !fits(`${text.slice(0, length)}…`));
    return tooLong > 3 ? `${text.slice(0, tooLong - 1)}…` : "";
  }

  /** The top of a slice, or undefined if its lane is hidden or has scrolled under the pinned ones. */
  topOf({ lane: { track, depth } }) {
    const top = this.lanes.y(track, depth);
    return track.pinned || top >= this.lanes.pinnedHeight ? top : undefined;
  }

  /** For a frame also its time on all lanes, and for work a line back to when it was submitted. */
  paintOutline(slice, thickness) {
    const [top, { table, track }] = [this.topOf(slice), slice.lane];
    if (top === undefined) return;
    const left = this.x(startOf(slice));
    const width = Math.max(1, this.x(endOf(slice)) - left);
    if (table.name === "frames")
      this.box(theme.first, left, RULER_HEIGHT, width, this.height, 0.08 * thickness);
    const queued = table.number(slice.at, "submit_ns");
    if (queued > 0) {
      const submitted = this.x(startOf(slice) - queued);
      this.box(theme.ink, submitted, top + track.laneHeight - 1, left - submitted, 1);
      this.box(theme.ink, submitted, top + track.laneHeight - 5, 1, 5);
    }
    Object.assign(this.pen, { strokeStyle: theme.ink, lineWidth: thickness });
    this.pen.strokeRect(left, top - 0.5, width, track.laneHeight);
  }

  paintSelection({ slice, partner, start, end }) {
    if (slice) {
      this.paintOutline(slice, 2);
      if (partner)
        this.paintLaunch(...(slice.lane.table.name === "work" ? [partner, slice] : [slice, partner]));
      return;
    }
    const [left, right] = [this.x(start), this.x(end)];
    this.box(theme.first, left, 0, right - left, this.height, 0.12);
    for (const x of [left, right]) this.box(theme.first, x - 0.5, 0, 1, this.height);
    if (right < 0 || left > this.width) return;
    const label = duration(end - start);
    const width = this.pen.measureText(label).width + 12;
    const labelLeft = clamp((left + right - width) / 2, 0, this.width - width);
    this.box(theme.first, labelLeft, 5, width, RULER_HEIGHT - 9);
    this.pen.fillStyle = theme.card;
    this.pen.fillText(label, labelLeft + 6, RULER_HEIGHT / 2 + 1);
  }

  /** A line from a call to the time at which its work was submitted, on the work's lane. */
  paintLaunch(call, work) {
    const [from, to] = [this.topOf(call), this.topOf(work)];
    if (from === undefined || to === undefined) return;
    for (const slice of [call, work]) this.paintOutline(slice, 1);
    const x = this.x(startOf(work) - work.lane.table.number(work.at, "submit_ns"));
    this.box(theme.ink, x, to + work.lane.track.laneHeight, 1, from - to - work.lane.track.laneHeight);
  }
}
