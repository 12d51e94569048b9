// The card of a back-test: its alarms, newest first, each with its series of observed and expected values.
const ALARM_BATCH_SIZE = 4;
const [OBSERVED_COLOR, EXPECTED_COLOR] = ["#1f2937", "#7ea0f0"];
const isBacktest = "observed" in fits;
const formatBucket = (fit) => `${fits.bucket_start[fit]} until ${keys.at(-1)[fit]}`;

/** Return the fits that have an alarm, of the selected response or of all: the newest first, and then by q. */
const listAlarms = () => allFits.filter((fit) => isAlarm(fit) && (state.response ?? fits.response[fit]) === fits.response[fit])
  .sort((a, b) => fits.time[b] - fits.time[a] || fits.holdout_q[a] - fits.holdout_q[b]);

function describeAlarm(fit) {
  const [observed, expected] = [fits.observed[fit], fits.expected[fit]];
  const opening = `From ${formatBucket(fit)}, ${data.responses[fits.response[fit]]} averaged ${formatNumber(observed)}`;
  if (expected == null) return `${opening}. The rows that could be predicted were off by ${formatNumber(fits.holdout_bias[fit])}.`;
  const change = observed >= 0 && expected > 0 ? `${formatNumber(100 * Math.abs(observed / expected - 1), 2)}%` : formatNumber(Math.abs(observed - expected));
  return `${opening}, where ${formatNumber(expected)} was expected: ${change} ${observed < expected ? "less" : "more"}.`;
}

/** Return a container with the chart of the observed and expected means in the series of `fit`. */
function createSeriesChart(fit) {
  const group = groups.get(getGroupId(fit));
  const buildLine = (name, color) => assignSegments(buildWindowRows(group, fits.response[fit], color, (other) =>
    ({ group: name, window: formatBucket(other), estimate: fits[name][other], isAlarm: name === "observed" && isAlarm(other) })), name);
  const [container, response] = [createElement("div", { className: "chart" }), data.responses[fits.response[fit]]];
  renderWindows(container, [...buildLine("expected", EXPECTED_COLOR), ...buildLine("observed", OBSERVED_COLOR)],
    `${group.name}: observed and expected ${response} through time`, response, 220);
  return container;
}

const createAlarmFigure = (fit) => createElement("figure", {},
  createElement("h4", {}, createStatusDot("alarm"), formatGroupName(fit)), createElement("p", {}, describeAlarm(fit)), createSeriesChart(fit),
  createElement("figcaption", { className: "small" }, "Black is observed, and blue is expected. Red rings are alarms."));

function createAlarmsCard() {
  const { tested, alarms, rate, latest, missing } = data.alarms;
  const remaining = listAlarms();
  const panels = createElement("div", { className: "panels" });
  const addFigures = () => {
    panels.append(...remaining.splice(0, ALARM_BATCH_SIZE).map(createAlarmFigure));
    Object.assign(moreButton, { hidden: !remaining.length, textContent: `Show more alarms (${formatInteger(remaining.length)} left)` });
  };
  const moreButton = createButton(addFigures);
  addFigures();
  const period = `the latest period, which ends at ${formatTime(latestTime)}`;
  const headline = latest.tested ? `${latest.alarms ? formatCount(latest.alarms, "alarm") : "No alarm"} among ${formatInteger(latest.tested)} checked in ${period}.`
    : `Nothing could be checked in ${period}, since there is too little history.`;
  return createElement("article", { className: "card finding full-width", id: "alarms" },
    createElement("h3", {}, headline),
    createElement("p", {}, joinSentences(
      tested > latest.tested && `Earlier periods have ${formatCount(alarms - latest.alarms, "alarm")} in ${formatCount(tested - latest.tested, "check")}.`,
      hasMultipleResponses && "These counts cover all responses.",
      missing.count && `${formatInteger(missing.count)} series had no usable rows in the latest period, such as ${joinClauses(missing.examples)}.`,
      "An alarm means that a period's average is unusually far from what the window before it predicted.",
      `If nothing changes, the chance of any alarm in a period is about ${formatNumber(100 * rate)}%.`)),
    panels, createElement("div", { className: "controls screen" }, moreButton));
}
