// Light or dark: as the system says, until the button says otherwise. Drawings listen for "themechange".

const COLOUR_NAMES = ["card", "ink", "faint", "rule", "band", "neutral", "first", "second", "alarm"];
const theme = {};

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  const style = getComputedStyle(document.body);
  for (const name of COLOUR_NAMES) theme[name] = style.getPropertyValue(`--${name}`).trim();
  Object.assign(theme, { dark, font: style.fontFamily });
  dispatchEvent(new Event("themechange"));
}

function startTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.addEventListener("change", () => setTheme(system.matches));
  byId("theme").addEventListener("click", () => setTheme(!theme.dark));
  setTheme(system.matches);
}

// A slice or a frame that is narrower than this many pixels gets no text.
const NARROWEST_LABELLED = 34;
// Light enough for dark text, and strong enough for both themes.
const PALETTE = [
  "#6c9df5",
  "#f5a647",
  "#58c08a",
  "#b395ee",
  "#4cc2d4",
  "#e98bc4",
  "#c9bf52",
  "#c49a7a",
  "#9ccc65",
  "#ee8a85",
  "#7fa8b8",
  "#9aa0f0",
];
