// The one tooltip, and the help for terms that it shows.

function showTooltip(x, y, ...content) {
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(...content);
  tooltip.hidden = false;
  const beside = (at, size, room) => Math.max(4, at + 16 + size < room - 16 ? at + 16 : at - 16 - size);
  tooltip.style.left = `${beside(x, tooltip.offsetWidth, innerWidth)}px`;
  tooltip.style.top = `${beside(y, tooltip.offsetHeight, innerHeight)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}

/** Shows what `content` gives while `target` has the focus, or the pointer, whose event it is then given. */
function giveTooltip(target, content) {
  target.addEventListener("pointermove", (event) =>
    showTooltip(event.clientX, event.clientY, ...content(event)),
  );
  target.addEventListener("focus", () => {
    const { left, bottom } = target.getBoundingClientRect();
    showTooltip(left, bottom - 10, ...content());
  });
  for (const leaving of ["pointerleave", "blur"]) target.addEventListener(leaving, hideTooltip);
}

function startHelp() {
  for (const term of document.querySelectorAll(".term")) {
    const [holder, help] = [term.closest("th") ?? term, term.title];
    term.removeAttribute("title");
    holder.tabIndex = 0;
    holder.setAttribute("aria-description", help);
    giveTooltip(holder, () => [help]);
  }
  addEventListener("keydown", (event) => event.key === "Escape" && hideTooltip());
  addEventListener("addresschange", hideTooltip);
  addEventListener("wheel", hideTooltip, { capture: true, passive: true });
}
