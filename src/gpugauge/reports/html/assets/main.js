async function main() {
  startTheme();
  startHelp();
  for (const panel of document.querySelectorAll(".panel")) new TablePanel(panel);
  // Before any drawing hears of the printing, the page gets the paper's width.
  addEventListener("beforeprint", () => document.body.classList.add("printing"));
  addEventListener("afterprint", () => document.body.classList.remove("printing"));
  const timeline = byId("tracks") && new Timeline(await loadTracks());
  await startCharts();
  startAddress();
  timeline?.paint();
  performance.mark("ready");
  document.body.dataset.ready = "true";
}

main();
