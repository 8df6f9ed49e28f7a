// The ranking of a plan's fleets at the reader's own prices and volume. `Repricing` in figure.py is its data.
// It returns the first bars, and calls `redraw` with new ones whenever the form changes.
function followForm({ fleets, prices, hours_a_month }, redraw) {
  const form = document.getElementById("repricing"), said = document.getElementById("repriced");
  const inputs = [...form.querySelectorAll("input")], mostBars = 5;
  const dollars = usd => "$" + Math.round(usd).toLocaleString("en-US");

  function bars() {
    const volume = Number(form.elements.volume.value);
    const change = new Map(inputs.map(input => [input.dataset.gpu, input.valueAsNumber - prices[input.dataset.gpu]]));
    const asPlanned = volume === 1 && [...change.values()].every(difference => !difference);
    const priced = fleets.filter(fleet => fleet.volume === volume).map(fleet => ({
      ...fleet,
      kind: fleet.kind === "advised" && !asPlanned ? "alternative" : fleet.kind,
      usd_per_month: fleet.usd_per_month + fleet.rented_gpus * hours_a_month * (change.get(fleet.gpu) ?? 0),
    })).sort((a, b) => a.usd_per_month - b.usd_per_month);
    const ranked = priced.filter(fleet => fleet.kind !== "today"), today = priced.find(fleet => fleet.kind === "today");
    const best = today?.meets && today.usd_per_month <= ranked[0].usd_per_month ? today : ranked[0];
    said.textContent = asPlanned ? "" : `With these figures the cheapest is ${best.name.replace("Today:", "today's")}, `
      + `at ${dollars(best.usd_per_month)} a month and ${dollars(12 * best.usd_per_month)} a year.`;
    return priced
      .filter(fleet => fleet.kind !== "alternative" || ranked.indexOf(fleet) < mostBars)
      .map((fleet, place) => ({
        ...fleet, place, label: `${dollars(fleet.usd_per_month)} · ${fleet.name}${fleet.kind === "advised" ? ", advised" : ""}`,
      }));
  }

  form.addEventListener("submit", event => event.preventDefault());
  form.addEventListener("input", () => {
    if (form.checkValidity()) redraw(bars());
    else said.textContent = "Give each GPU a price of 0 or more. The bars still show the last prices.";
  });
  return bars();
}
