// Number formatting.
const integerFormat = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const formatInteger = (value) => value == null ? "–" : integerFormat.format(value);
const formatCount = (value, noun) => `${formatInteger(value)} ${noun}${value === 1 ? "" : "s"}`;

/** Format `value` to `digits` significant digits. charts.py has the same format as a Vega expression. */
function formatNumber(value, digits = 4) {
  if (value == null) return "–";
  const rounded = +value.toPrecision(digits);
  const magnitude = Math.abs(rounded);
  const isScientific = magnitude && (magnitude < 1e-4 || magnitude >= 1e9);
  const formatLarge = () =>
    digits > 4 && rounded % 1 ? rounded.toLocaleString("en-US", { maximumFractionDigits: 8 }) : formatInteger(value);
  return (isScientific ? rounded.toExponential() : magnitude >= 1e4 ? formatLarge() : String(rounded)).replace(/^-/, "−");
}

/** Format an interval with enough digits to distinguish its bounds. */
function formatInterval(low, high, formatBound = formatNumber, minDigits = 4) {
  if (low == null || high == null) return "–";
  const digits = makeRange(minDigits, 13).find((digitCount) => formatBound(low, digitCount) !== formatBound(high, digitCount));
  return `${formatBound(low, digits)} to ${formatBound(high, digits)}`;
}
