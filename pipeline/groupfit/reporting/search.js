// Key search that ignores case and accents, and ranks whole-value matches above substring matches.
// Letters with a stroke and ligatures have no decomposition.
const LETTER_REPLACEMENTS = { ø: "o", ł: "l", đ: "d", ð: "d", ħ: "h", ı: "i", ß: "ss", æ: "ae", œ: "oe", ς: "σ", "’": "'" };
const normalizeText = (text) =>
  text.normalize("NFKD").toLowerCase().replace(/\p{M}/gu, "").replace(/[øłđðħıßæœς’]/g, (letter) => LETTER_REPLACEMENTS[letter]);
const splitWords = (text) => normalizeText(text).split(/[\s,·]+/).filter(Boolean);
const padWords = (text) => ` ${splitWords(text).join(" ")} `;

/** Score a match by its whole key values, then by its whole words, then by whether they are in key order. */
function scoreMatch(query, words, values) {
  let [remainingQuery, valueMatchCount, orderBonus, previousIndex] = [query, 0, 1, -1];
  for (const value of values) {
    const index = remainingQuery.indexOf(value);
    if (index < 0) continue;
    remainingQuery = remainingQuery.replace(value, ` ${"\n".repeat(value.length - 2)} `);
    valueMatchCount += value.split(" ").length - 2;
    if (index < previousIndex) orderBonus = 0;
    previousIndex = index;
  }
  const wordMatchCount = words.filter((word) => values.some((value) => value.includes(` ${word} `))).length;
  return 2 * (valueMatchCount * (words.length + 1) + wordMatchCount) + orderBonus;
}

/**
 * Return whether `values` match `words` without standing in for another key. A word that is in `vocabulary` must be
 * a whole word of `values`, as often as it is repeated, and a number must not be part of a longer one.
 */
function isFaithfulMatch(words, values, vocabulary) {
  const text = values.join("");
  return words.every((word) => {
    if (vocabulary.has(word)) return text.split(" ").filter((other) => other === word).length >= words.filter((other) => other === word).length;
    return !/^\d+$/.test(word) || text.match(/\d+(\.\d+)?/g).includes(word);
  });
}

/** Return a function that finds the items containing all words of a query: `all`, and the top-scoring `closest`. */
function createSearchFunction(items, getKeys) {
  let searchIndex, vocabulary;
  return (text) => {
    const [words, query] = [splitWords(text), padWords(text)];
    if (!words.length) return { all: items, closest: items };
    const cache = new Map();
    const normalizeValue = (value) => cache.get(value) ?? cache.set(value, padWords(formatKey(value))).get(value);
    searchIndex ??= items.map((item) => ({ item, values: getKeys(item).map(normalizeValue) }));
    vocabulary ??= new Set([...cache.values()].flatMap(splitWords));
    const hits = searchIndex.filter(({ values }) => words.every((word) => values.some((value) => value.includes(word))));
    const scores = hits.map(({ values }) => isFaithfulMatch(words, values, vocabulary) ? scoreMatch(query, words, values) : -1);
    const bestScore = scores.reduce((a, b) => Math.max(a, b), 0);
    const all = hits.map(({ item }) => item);
    return { all, closest: all.filter((_, index) => scores[index] === bestScore) };
  };
}
