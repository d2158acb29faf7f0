import js from '@eslint/js';
import typescript from 'typescript-eslint';

export default [
  { ignores: ['bundle', 'lib'] },
  js.configs.recommended,
  ...typescript.configs.strict,
  { files: ['bundler.config.js'], languageOptions: { sourceType: 'commonjs' } },
];
