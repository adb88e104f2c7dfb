import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

export default defineConfig([
  globalIgnores([".*/", "build/", "app/console/assets/vendor/"]),
  {
    files: ["app/console/assets/scripts/*.js"],
    extends: [js.configs.recommended],
    languageOptions: {
      globals: { ...globals.browser, L: "readonly", Supercluster: "readonly" },
    },
    rules: {
      eqeqeq: "error",
      "no-nested-ternary": "error",
      "no-shadow": "error",
      "no-var": "error",
      "prefer-const": "error",
      // Upstream text must never be parsed as HTML.
      "no-restricted-properties": [
        "error",
        { property: "innerHTML" },
        { property: "outerHTML" },
        { property: "insertAdjacentHTML" },
      ],
    },
  },
]);
