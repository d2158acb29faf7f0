"use strict";(self.rspackChunknbguard=self.rspackChunknbguard||[]).push([[1],{27(n,r,e){var o=e(25),t=e.n(o),a=e(26),i=(e.n(a))()(t());i.push([n.id,`/* A card hides its buttons by an inline style, so that they show only where this extension can act. */
.jp-NotebookPanel .jp-CodeCell .nbguard-actions,
.nbg-panel .nbguard-actions {
  display: flex !important;
  flex-wrap: wrap;
  gap: 0 6px;
  margin-bottom: 6px;
}
.jp-NotebookPanel .nbguard-stop {
  display: inline-block !important;
}
.jp-NotebookPanel .nbguard-hint {
  display: none;
}
.nbguard-actions button.nbguard-action {
  max-width: 100%;
  min-height: 28px;
  margin: 6px 0 0;
  padding: 3px 10px;
  border: 1px solid var(--jp-border-color1);
  border-radius: 4px;
  color: var(--jp-ui-font-color1);
  background: var(--jp-layout-color1);
  font: var(--jp-ui-font-size1) / 1.3 var(--jp-ui-font-family);
  cursor: pointer;
}
.nbguard-rest .nbguard-actions button.nbguard-action {
  min-height: 24px;
  margin-top: 4px;
  padding: 2px 8px;
  font-size: 12px;
}
.jp-NotebookPanel .jp-CodeCell .nbguard-rest .nbguard-actions {
  margin-bottom: 2px;
}
.nbguard-actions button.nbguard-action:hover {
  background: var(--jp-layout-color2);
}
/* The theme's own blue is too light under white text. */
.nbguard-actions button.nbguard-primary {
  border-color: #1565c0;
  color: #fff;
  background: #1565c0;
  font-weight: 600;
}
.nbguard-actions button.nbguard-primary:hover {
  background: #0d47a1;
}
.nbguard-actions button.nbguard-action[aria-busy='true'] {
  cursor: progress;
}
:is(.nbguard-action, .nbguard-stop, .nbguard):focus-visible {
  outline: 2px solid var(--jp-brand-color1);
  outline-offset: 1px;
}
.nbguard-remark,
.nbguard-answer {
  flex-basis: 100%;
  overflow-wrap: anywhere;
  color: var(--jp-ui-font-color1);
}
.nbguard-remark {
  margin-top: 4px;
  font-size: 12px;
  opacity: 0.8;
}
.nbguard-answer:not(:empty) {
  margin-top: 4px;
  white-space: pre-line;
}
/* restarts.ts sets these two on the rows that an earlier kernel has made. */
.nbguard-same-kernel {
  display: var(--nbguard-same-kernel, block);
}
.nbguard-other-kernel {
  display: var(--nbguard-other-kernel, none);
}

/* Directly under its card, the panel would only repeat it. */
.jp-OutputArea-child:has(.nbguard .nbguard-actions) + .jp-OutputArea-child:has(.nbg-panel) {
  display: none;
}
.nbg-panel-frame {
  max-width: 900px;
  margin: 8px 0 4px;
  padding: 2px 12px;
  border-left: 3px solid var(--jp-border-color1);
  overflow-wrap: anywhere;
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
  line-height: 1.5;
}
.nbg-panel-frame[data-severity='warning'] {
  border-color: var(--jp-warn-color1);
}
.nbg-panel-frame[data-severity='error'] {
  border-color: var(--jp-error-color1);
}
.nbg-panel :is(code, summary) {
  font-size: 12px;
  opacity: 0.8;
}
.nbg-panel code {
  font-family: var(--jp-code-font-family);
  white-space: nowrap;
}
.nbg-panel summary {
  cursor: pointer;
}
.nbg-panel textarea {
  box-sizing: border-box;
  width: 100%;
  margin-top: 6px;
  color: inherit;
  background: none;
}
`,""]),e.d(r,{},{A:i})},24(n,r,e){var o=e(25),t=e.n(o),a=e(26),i=e.n(a),p=e(27),s=i()(t());s.i(p.A),s.push([n.id,`/* JupyterLab's own accent colours are too pale for text. These pass WCAG AA on its backgrounds. */
.nbg-sidebar,
.nbg-status {
  --nbg-good: #17702b;
  --nbg-warning: #8f4b00;
  --nbg-error: #b71c1c;
  --nbg-accent: #1565c0;
  --nbg-quiet: rgb(0 0 0 / 66%);
  --nbg-tint: rgb(128 128 128 / 10%);
  --nbg-highlight: rgb(255 179 0 / 22%);
}
[data-jp-theme-light='false'] :is(.nbg-sidebar, .nbg-status) {
  --nbg-good: #81d68e;
  --nbg-warning: #ffb74d;
  --nbg-error: #ffa199;
  --nbg-accent: #64b5f6;
  --nbg-quiet: rgb(255 255 255 / 72%);
  --nbg-tint: rgb(128 128 128 / 16%);
}
.nbg-stale {
  --nbg-good: var(--nbg-quiet);
  --nbg-accent: var(--nbg-quiet);
}
:is(.nbg-sidebar, .nbg-status) [data-tone='good'] {
  color: var(--nbg-good);
}
:is(.nbg-sidebar, .nbg-status) [data-tone='warning'] {
  color: var(--nbg-warning);
}
:is(.nbg-sidebar, .nbg-status) [data-tone='error'] {
  color: var(--nbg-error);
}

.nbg-sidebar {
  padding: 0 12px 12px;
  overflow: hidden auto;
  overflow-wrap: anywhere;
  outline: none;
  color: var(--jp-ui-font-color1);
  background: var(--jp-layout-color1);
  font-size: var(--jp-ui-font-size1);
  font-variant-numeric: tabular-nums;
  line-height: 1.4;
}
.nbg-sidebar h2 {
  margin: 0 -12px;
  padding: 8px 12px;
  border-bottom: var(--jp-border-width) solid var(--jp-border-color2);
  font-size: var(--jp-ui-font-size0);
  font-weight: 600;
  letter-spacing: 1px;
  text-transform: uppercase;
}
.nbg-sidebar :is(h3, h4, h5) {
  margin: 0 0 2px;
  font-size: inherit;
  font-weight: 600;
}
.nbg-sidebar b {
  font-weight: 600;
}
.nbg-sidebar header {
  margin-top: 12px;
}
.nbg-sidebar header h3 {
  margin: 0;
  font-weight: normal;
}
.nbg-sidebar section:not(:empty) {
  margin-top: 12px;
  padding-top: 12px;
  border-top: var(--jp-border-width) solid var(--jp-border-color2);
}
.nbg-sidebar summary {
  padding: 3px 0;
  cursor: pointer;
}
.nbg-sidebar p {
  margin: 4px 0;
}
#nbguard-sidebar :is(pre, code) {
  padding: 0;
  color: inherit;
  background: none;
  font-family: var(--jp-code-font-family);
  font-size: 11px;
  line-height: 1.5;
  white-space: pre-wrap;
}
#nbguard-sidebar pre {
  max-height: 320px;
  margin: 6px 0;
  padding: 6px 8px;
  overflow: auto;
  border-radius: 4px;
  background: var(--nbg-tint);
}
.nbg-sidebar table {
  width: 100%;
  margin-top: 4px;
  border-collapse: collapse;
  font-size: 12px;
  text-align: right;
  overflow-wrap: normal;
}
.nbg-sidebar :is(th, td) {
  padding: 2px 0 2px 4px;
  font-weight: normal;
}
.nbg-sidebar tbody {
  vertical-align: top;
  white-space: nowrap;
}
.nbg-sidebar tbody div {
  font-size: 11px;
  white-space: normal;
}
.nbg-sidebar thead {
  border-bottom: var(--jp-border-width) solid var(--jp-border-color2);
  color: var(--nbg-quiet);
  font-size: 11px;
  line-height: 1.2;
  vertical-align: bottom;
}
.nbg-sidebar th:first-child {
  padding-left: 0;
  text-align: left;
}
.nbg-sidebar progress {
  display: block;
  width: 100%;
  height: 4px;
  margin: 6px 0;
  overflow: hidden;
  border: 0;
  border-radius: 2px;
  background: var(--jp-border-color2);
  appearance: none;
}
.nbg-sidebar progress::-webkit-progress-bar {
  background: none;
}
.nbg-sidebar progress::-webkit-progress-value {
  background: var(--nbg-accent);
}
.nbg-sidebar progress::-moz-progress-bar {
  background: var(--nbg-accent);
}
#nbguard-sidebar :focus-visible,
.nbg-status:focus-visible {
  outline: 2px solid var(--nbg-accent);
}
.nbg-row {
  display: flex;
  gap: 8px;
  align-items: baseline;
  justify-content: space-between;
}
.nbg-quiet,
#nbguard-sidebar code.nbg-quiet {
  color: var(--nbg-quiet, var(--jp-ui-font-color2));
}
.nbg-small {
  font-size: 12px;
}
.nbg-where {
  overflow-wrap: anywhere;
  white-space: pre-line;
}
.nbg-headline {
  font-size: var(--jp-ui-font-size3);
  font-weight: 600;
}
.nbg-verdict {
  white-space: nowrap;
}
.nbg-status {
  display: flex;
  gap: 5px;
  align-items: center;
}
.nbg-status svg {
  display: block;
}
.nbg-commands {
  display: grid;
  grid-template-columns: repeat(auto-fill, minmax(108px, 1fr));
  gap: 6px;
}
.nbg-commands:not(:empty) {
  margin-top: 10px;
}
#nbguard-sidebar .nbg-commands > button {
  height: 28px;
  margin: 0;
  padding: 0 2px;
  border-radius: 4px;
  font-family: inherit;
  font-size: 12px;
  white-space: nowrap;
}
.nbg-actions {
  display: flex;
  flex-wrap: wrap;
  align-items: center;
  gap: 4px;
  margin-top: 6px;
}
.nbg-sidebar button.nbg-button {
  height: 26px;
  padding: 0 8px;
  border: var(--jp-border-width) solid var(--jp-border-color1);
  color: var(--jp-ui-font-color1);
  background: var(--jp-layout-color1);
  line-height: normal;
  cursor: pointer;
}
.nbg-kernel,
.nbg-status {
  padding: 3px 4px;
  border: 0;
  color: var(--jp-ui-font-color1);
  background: none;
  font: inherit;
  text-align: left;
  cursor: pointer;
}
.nbg-kernel {
  width: 100%;
}
.nbg-status {
  font-size: var(--jp-ui-font-size1);
}
.nbg-sidebar button.nbg-button:hover,
.nbg-kernel:hover,
.nbg-status:hover {
  background: var(--jp-layout-color2);
}
.nbg-outcome {
  margin-top: 12px;
  padding: 8px;
  border: var(--jp-border-width) solid var(--jp-border-color1);
  border-radius: 4px;
}
.nbg-close {
  flex: none;
  width: 24px;
  height: 24px;
  padding: 0;
  border: 0;
  color: inherit;
  background: none;
  cursor: pointer;
}
.nbg-sidebar .nbg-trouble {
  margin: 0 -12px;
  padding: 8px 12px;
  background: var(--nbg-highlight);
}
.nbg-sidebar .nbg-age {
  margin: 14px 0 -6px;
  color: var(--nbg-quiet);
  font-style: italic;
}
.nbg-finding {
  margin-top: 14px;
  padding-left: 10px;
  border-left: 3px solid var(--jp-border-color1);
}
.nbg-finding[data-severity='warning'] {
  border-color: var(--nbg-warning);
}
.nbg-finding[data-severity='error'] {
  border-color: var(--nbg-error);
}
.nbg-finding:not([data-severity='note']) h4 {
  font-size: 15px;
  line-height: 1.3;
}
.nbg-finding ul {
  margin: 2px 0 6px;
  padding-left: 16px;
}
.nbg-fix {
  margin: 8px 0;
}
.nbg-fix p {
  margin-top: 0;
}
.nbg-fix .nbg-commands:not(:empty) {
  grid-template-columns: 120px;
  margin-top: 0;
}
.nbg-excerpt {
  margin: 8px 0;
  padding-bottom: 4px;
  border-radius: 4px;
  background: var(--nbg-tint);
}
.nbg-excerpt figcaption {
  padding: 4px 8px;
  font-size: 11px;
}
.nbg-line {
  display: flex;
  gap: 8px;
  padding: 0 6px;
  color: var(--nbg-quiet);
  font: 11px / 1.5 var(--jp-code-font-family);
}
.nbg-line > span {
  flex: none;
  min-width: 2ch;
  text-align: right;
  user-select: none;
}
mark.nbg-line {
  color: inherit;
  background: var(--nbg-highlight);
  font-weight: 600;
}
.nbg-loader:not(:first-child),
.nbg-timeline:not(:first-child) {
  margin-top: 10px;
}
.nbg-timeline {
  display: grid;
  grid-template-columns: minmax(44px, auto) 1fr;
  gap: 4px 5px;
}
.nbg-timeline > .nbg-row {
  grid-column: 1 / -1;
}
.nbg-timeline svg {
  box-sizing: border-box;
  width: 100%;
  height: 44px;
  overflow: visible;
  border: solid var(--jp-border-color1);
  border-width: 0 0 1px 1px;
}
.nbg-timeline polygon {
  fill: var(--nbg-accent);
  opacity: 0.12;
}
.nbg-timeline polyline {
  fill: none;
  stroke: var(--nbg-accent);
  stroke-width: 1.5;
  stroke-linejoin: round;
  vector-effect: non-scaling-stroke;
}
.nbg-axis {
  display: flex;
  justify-content: space-between;
  color: var(--nbg-quiet);
  font-size: 11px;
  line-height: 1;
  white-space: nowrap;
}
.nbg-values {
  flex-direction: column;
  text-align: right;
}
.nbg-times {
  grid-column: 2;
}
.nbg-gpu {
  margin-bottom: 8px;
}
`,""]),e.d(r,{},{A:s})},26(n){n.exports=function(n){var r=[];return r.toString=function(){return this.map(function(r){var e="",o=void 0!==r[5];return r[4]&&(e+="@supports (".concat(r[4],") {")),r[2]&&(e+="@media ".concat(r[2]," {")),o&&(e+="@layer".concat(r[5].length>0?" ".concat(r[5]):""," {")),e+=n(r),o&&(e+="}"),r[2]&&(e+="}"),r[4]&&(e+="}"),e}).join("")},r.i=function(n,e,o,t,a){"string"==typeof n&&(n=[[null,n,void 0]]);var i={};if(o)for(var p=0;p<this.length;p++){var s=this[p][0];null!=s&&(i[s]=!0)}for(var g=0;g<n.length;g++){var d=[].concat(n[g]);o&&i[d[0]]||(void 0!==a&&(void 0===d[5]||(d[1]="@layer".concat(d[5].length>0?" ".concat(d[5]):""," {").concat(d[1],"}")),d[5]=a),e&&(d[2]&&(d[1]="@media ".concat(d[2]," {").concat(d[1],"}")),d[2]=e),t&&(d[4]?(d[1]="@supports (".concat(d[4],") {").concat(d[1],"}"),d[4]=t):d[4]="".concat(t)),r.push(d))}},r}},25(n){n.exports=function(n){return n[1]}},17(n,r,e){e.r(r);var o=e(18),t=e.n(o),a=e(19),i=e.n(a),p=e(20),s=e.n(p),g=e(21),d=e.n(g),b=e(22),l=e.n(b),c=e(23),u=e.n(c),f=e(24),h={};h.styleTagTransform=u(),h.setAttributes=d(),h.insert=s().bind(null,"head"),h.domAPI=i(),h.insertStyleElement=l(),t()(f.A,h);let x=f.A&&f.A.locals?f.A.locals:void 0;e.d(r,{},{default:x})},18(n){var r=[];function e(n){for(var e=-1,o=0;o<r.length;o++)if(r[o].identifier===n){e=o;break}return e}function o(n,o){for(var t={},a=[],i=0;i<n.length;i++){var p=n[i],s=o.base?p[0]+o.base:p[0],g=t[s]||0,d="".concat(s," ").concat(g);t[s]=g+1;var b=e(d),l={css:p[1],media:p[2],sourceMap:p[3],supports:p[4],layer:p[5]};if(-1!==b)r[b].references++,r[b].updater(l);else{var c=function(n,r){var e=r.domAPI(r);return e.update(n),function(r){r?(r.css!==n.css||r.media!==n.media||r.sourceMap!==n.sourceMap||r.supports!==n.supports||r.layer!==n.layer)&&e.update(n=r):e.remove()}}(l,o);o.byIndex=i,r.splice(i,0,{identifier:d,updater:c,references:1})}a.push(d)}return a}n.exports=function(n,t){var a=o(n=n||[],t=t||{});return function(n){n=n||[];for(var i=0;i<a.length;i++){var p=e(a[i]);r[p].references--}for(var s=o(n,t),g=0;g<a.length;g++){var d=e(a[g]);0===r[d].references&&(r[d].updater(),r.splice(d,1))}a=s}}},20(n){var r={};n.exports=function(n,e){var o=function(n){if(void 0===r[n]){var e=document.querySelector(n);if(window.HTMLIFrameElement&&e instanceof window.HTMLIFrameElement)try{e=e.contentDocument.head}catch(n){e=null}r[n]=e}return r[n]}(n);if(!o)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");o.appendChild(e)}},22(n){n.exports=function(n){var r=document.createElement("style");return n.setAttributes(r,n.attributes),n.insert(r,n.options),r}},21(n,r,e){n.exports=function(n){var r=e.nc;r&&n.setAttribute("nonce",r)}},19(n){n.exports=function(n){if("u"<typeof document)return{update:function(){},remove:function(){}};var r=n.insertStyleElement(n);return{update:function(e){var o,t,a;o="",e.supports&&(o+="@supports (".concat(e.supports,") {")),e.media&&(o+="@media ".concat(e.media," {")),(t=void 0!==e.layer)&&(o+="@layer".concat(e.layer.length>0?" ".concat(e.layer):""," {")),o+=e.css,t&&(o+="}"),e.media&&(o+="}"),e.supports&&(o+="}"),(a=e.sourceMap)&&"u">typeof btoa&&(o+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(a))))," */")),n.styleTagTransform(o,r,n.options)},remove:function(){var n;null===(n=r).parentNode||n.parentNode.removeChild(n)}}}},23(n){n.exports=function(n,r){if(r.styleSheet)r.styleSheet.cssText=n;else{for(;r.firstChild;)r.removeChild(r.firstChild);r.appendChild(document.createTextNode(n))}}}}]);