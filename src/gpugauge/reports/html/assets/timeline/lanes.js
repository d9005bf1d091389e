// Which tracks are shown and where, as they are folded, pinned and filtered; and the column of their names.

const RULER_HEIGHT = 28;
const GROUP_HEIGHT = 24;
const TRACK_PADDING = 3;
const CURVE_HEIGHT = 24;
const WORK_HEIGHT = 24;
const LANE_HEIGHT = 17;
const FIRST_BOX_HEIGHT = 520;

class Lanes {
  /** `changed` is called when the user has rearranged them. */
  constructor(tracks, changed) {
    Object.assign(this, { tracks, changed, box: byId("lanes") });
    byId("lane-filter").addEventListener("input", (event) => changed({ lanes: event.target.value || null }));
    byId("only-marked").addEventListener("change", (event) =>
      changed({ only: event.target.checked ? 1 : null }),
    );
  }

  /** Fills `shown` and `bands` as the address says. A `top` counts from the top of all lanes. */
  arrange(marks) {
    const [foldedGroups, foldedTracks, pinned] = ["fold-groups", "fold", "pin"].map(address.numbers);
    const filter = (byId("lane-filter").value = address.get("lanes") ?? "").trim().toLowerCase();
    const onlyMarked = (byId("only-marked").checked = Boolean(address.get("only"))) && marks.total > 0;
    const isWanted = (track) =>
      `${track.group} ${track.name}`.toLowerCase().includes(filter) &&
      (!onlyMarked || marks.tracks.has(track));
    [this.shown, this.bands, this.height] = [[], [], RULER_HEIGHT];
    for (const track of this.tracks.all) {
      Object.assign(track, {
        top: undefined,
        pinned: pinned.includes(track.number),
        folded: foldedTracks.includes(track.number),
      });
    }
    const pinnedNames = this.tracks.all.filter((track) => track.pinned).map((track) => this.place(track));
    this.pinnedHeight = this.height;
    const names = this.tracks.groups.flatMap((group, number) => {
      const wanted = group.tracks.filter((track) => !track.pinned && isWanted(track));
      if (!wanted.length) return [];
      const folded = foldedGroups.includes(number);
      const button = this.toggle(
        "fold-groups",
        number,
        { className: "group", ariaExpanded: !folded },
        group.name,
      );
      this.bands.push(this.height);
      this.height += GROUP_HEIGHT;
      return [button, ...(folded ? [] : wanted.map((track) => this.place(track)))];
    });
    this.showNames(
      pinnedNames,
      names.length ? names : [element("p", { className: "note" }, "No other lane matches.")],
    );
  }

  /** Puts a track below those so far, and gives its name's row. */
  place(track) {
    const laneHeight = track.curve ? CURVE_HEIGHT : track.table === "work" ? WORK_HEIGHT : LANE_HEIGHT;
    const shownLanes = track.lanes.slice(0, track.folded ? 1 : undefined);
    const height = Math.max(1, shownLanes.length) * laneHeight + 2 * TRACK_PADDING;
    Object.assign(track, { top: this.height, height, laneHeight, shownLanes });
    this.shown.push(track);
    this.height += height;
    const name = track.pinned ? `${track.name} · ${track.group}` : track.name;
    const fold = {
      className: "fold",
      title: "Fold to one lane",
      ariaLabel: `Fold ${name}`,
      ariaExpanded: !track.folded,
    };
    const pin = {
      className: "pin",
      title: "Pin to the top",
      ariaLabel: `Pin ${name}`,
      ariaPressed: track.pinned,
    };
    return element(
      "div",
      {
        className: "track",
        style: { height: `${height}px`, lineHeight: `${laneHeight + 2 * TRACK_PADDING - 1}px` },
      },
      element("span", { title: name }, name),
      track.lanes.length > 1 && this.toggle("fold", track.number, fold),
      this.toggle("pin", track.number, pin),
    );
  }

  /** A button that adds `number` to a list in the address, or takes it out. */
  toggle(key, number, properties, ...children) {
    const onclick = () => {
      const listed = address.numbers(key);
      const toggled = listed.includes(number)
        ? listed.filter((other) => other !== number)
        : [...listed, number];
      this.changed({ [key]: toggled.join() || null });
      byId(`${key}-${number}`)?.focus({ preventScroll: true });
    };
    return element("button", { id: `${key}-${number}`, onclick, ...properties }, ...children);
  }

  showNames(pinned, scrolling) {
    const ruler = byId("pinned-names").firstElementChild;
    while (ruler.nextSibling) ruler.nextSibling.remove();
    ruler.after(...pinned);
    const names = document.createDocumentFragment();
    for (const name of scrolling) names.append(name);
    byId("scrolling-names").replaceChildren(names);
    // The box fits its lanes until the user drags it to a height of their own.
    if (this.box.style.height === (this.fittedHeight ?? "")) {
      this.fittedHeight = this.box.style.height = `${clamp(this.height, 80, FIRST_BOX_HEIGHT) + 2}px`;
    }
  }

  /** Where a track, or one of its lanes, begins on the canvas. Undefined if it is not shown. */
  y(track, depth) {
    if (track.top === undefined || (depth && depth >= track.shownLanes.length)) return undefined;
    const inside = depth === undefined ? 0 : TRACK_PADDING + depth * track.laneHeight;
    return track.top + inside - (track.pinned ? 0 : this.box.scrollTop);
  }

  /** The track at a height of the canvas, and its lane there. */
  at(y) {
    const track = this.shown.find(
      (one) => one.pinned === y < this.pinnedHeight && y >= this.y(one) && y < this.y(one) + one.height,
    );
    const depth =
      track && clamp(Math.floor((y - this.y(track, 0)) / track.laneHeight), 0, track.shownLanes.length - 1);
    return { track, lane: track?.shownLanes[depth] };
  }

  /** Undoes whatever hides a track or its lane. */
  unhiding(track, depth) {
    const without = (key, number) => ({
      [key]:
        address
          .numbers(key)
          .filter((other) => other !== number)
          .join() || null,
    });
    const group = this.tracks.groups.findIndex(({ tracks }) => tracks.includes(track));
    const filters = track.top === undefined && cleared(["lanes", "only"]);
    return { ...without("fold-groups", group), ...(depth && without("fold", track.number)), ...filters };
  }

  scrollTo(track, depth = 0) {
    if (this.y(track, depth) === undefined) this.changed(this.unhiding(track, depth));
    const [y, room] = [this.y(track, depth), this.box.clientHeight];
    if (!track.pinned && (y < this.pinnedHeight || y + track.laneHeight > room)) {
      this.box.scrollTop += y - this.pinnedHeight - (room - this.pinnedHeight) / 3;
    }
  }
}
