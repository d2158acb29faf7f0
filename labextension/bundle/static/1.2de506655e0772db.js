"use strict";(self.rspackChunknbguard=self.rspackChunknbguard||[]).push([[1],{24(r,e,n){var t=n(25),o=n.n(t),a=n(26),i=(n.n(a))()(o());i.push([r.id,`.nbg-sidebar {
  padding: 0 12px 12px;
  overflow: hidden auto;
  overflow-wrap: anywhere;
  outline: none;
  color: var(--jp-ui-font-color1);
  background: var(--jp-layout-color1);
  font-size: var(--jp-ui-font-size1);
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
.nbg-sidebar h3,
.nbg-sidebar h4,
.nbg-sidebar summary {
  margin: 0 0 4px;
  font-size: var(--jp-ui-font-size1);
  font-weight: 600;
}
.nbg-sidebar summary {
  cursor: pointer;
}
.nbg-sidebar section,
.nbg-sidebar details,
.nbg-finding {
  margin-top: 14px;
}
.nbg-sidebar p {
  margin: 4px 0;
}
#nbguard-sidebar pre,
#nbguard-sidebar code,
.nbg-finding ul {
  font-family: var(--jp-code-font-family);
  font-size: var(--jp-ui-font-size0);
}
.nbg-sidebar pre {
  max-height: 320px;
  margin: 4px 0;
  padding: 6px;
  overflow: auto;
  white-space: pre-wrap;
  background: var(--jp-layout-color2);
}
.nbg-sidebar table {
  width: 100%;
  margin-top: 4px;
  border-collapse: collapse;
  font-size: var(--jp-ui-font-size0);
  font-variant-numeric: tabular-nums;
  text-align: right;
  white-space: nowrap;
}
.nbg-sidebar th {
  font-weight: normal;
}
.nbg-sidebar thead {
  border-bottom: var(--jp-border-width) solid var(--jp-border-color2);
  color: var(--jp-ui-font-color2);
}
.nbg-sidebar th:first-child {
  text-align: left;
}
.nbg-sidebar progress {
  width: 100%;
  accent-color: var(--jp-brand-color1);
}
.nbg-sidebar :focus-visible,
.nbg-status:focus-visible {
  outline: 2px solid var(--jp-brand-color1);
}
.nbg-row {
  display: flex;
  gap: 8px;
  align-items: baseline;
  justify-content: space-between;
}
.nbg-quiet {
  color: var(--jp-ui-font-color2);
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
.nbg-verdict[data-state='training'] > span,
.nbg-sidebar [data-health='busy'] span {
  color: var(--jp-success-color1);
}
.nbg-verdict:is(
    [data-state='retrying'],
    [data-state='at-risk'],
    [data-state='stuck'],
    [data-state='frozen']
  )
  > span,
.nbg-sidebar [data-health='stuck'] span {
  color: var(--jp-warn-color1);
}
.nbg-verdict[data-state='died'] > span,
.nbg-sidebar [data-health='dead'] span {
  color: var(--jp-error-color1);
}
.nbg-actions {
  display: flex;
  flex-wrap: wrap;
  align-items: center;
  gap: 4px;
  margin-top: 6px;
}
:is(.nbg-sidebar, .nbg-panel) button.nbg-button {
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
:is(.nbg-sidebar, .nbg-panel) button.nbg-button:hover,
.nbg-kernel:hover,
.nbg-status:hover {
  background: var(--jp-layout-color2);
}
.nbg-outcome {
  padding: 6px 8px;
  border: var(--jp-border-width) solid var(--jp-border-color1);
}
.nbg-outcome .jp-Button {
  flex: none;
  color: inherit;
}
.nbg-finding {
  padding-left: 8px;
  border-left: 3px solid var(--jp-border-color1);
}
.nbg-finding[data-severity='warning'] {
  border-color: var(--jp-warn-color1);
}
.nbg-finding[data-severity='error'] {
  border-color: var(--jp-error-color1);
}
.nbg-finding :is(ul, ol) {
  margin: 6px 0;
  padding-left: 18px;
}
.nbg-sidebar .nbg-age {
  margin-top: 14px;
  font-style: italic;
}
.nbg-stale {
  opacity: 0.55;
  filter: grayscale(1);
}
.nbg-timeline svg {
  display: block;
  width: 100%;
  height: 28px;
  margin-bottom: 6px;
}
.nbg-timeline polygon {
  fill: var(--jp-brand-color1);
  opacity: 0.15;
}
.nbg-timeline polyline {
  fill: none;
  stroke: var(--jp-brand-color1);
  stroke-width: 1.5;
  vector-effect: non-scaling-stroke;
}
.nbg-gpu {
  margin-bottom: 8px;
}
.nbg-panel {
  max-width: 900px;
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
}
.nbg-panel button {
  font: inherit;
}
.nbg-panel :is(summary, .nbg-where:not(:empty)) {
  margin: 6px 0;
}
.nbg-panel summary {
  cursor: pointer;
}
.nbg-panel textarea {
  box-sizing: border-box;
  width: 100%;
  color: inherit;
  background: none;
}
`,""]),n.d(e,{},{A:i})},26(r){r.exports=function(r){var e=[];return e.toString=function(){return this.map(function(e){var n="",t=void 0!==e[5];return e[4]&&(n+="@supports (".concat(e[4],") {")),e[2]&&(n+="@media ".concat(e[2]," {")),t&&(n+="@layer".concat(e[5].length>0?" ".concat(e[5]):""," {")),n+=r(e),t&&(n+="}"),e[2]&&(n+="}"),e[4]&&(n+="}"),n}).join("")},e.i=function(r,n,t,o,a){"string"==typeof r&&(r=[[null,r,void 0]]);var i={};if(t)for(var s=0;s<this.length;s++){var p=this[s][0];null!=p&&(i[p]=!0)}for(var l=0;l<r.length;l++){var c=[].concat(r[l]);t&&i[c[0]]||(void 0!==a&&(void 0===c[5]||(c[1]="@layer".concat(c[5].length>0?" ".concat(c[5]):""," {").concat(c[1],"}")),c[5]=a),n&&(c[2]&&(c[1]="@media ".concat(c[2]," {").concat(c[1],"}")),c[2]=n),o&&(c[4]?(c[1]="@supports (".concat(c[4],") {").concat(c[1],"}"),c[4]=o):c[4]="".concat(o)),e.push(c))}},e}},25(r){r.exports=function(r){return r[1]}},17(r,e,n){n.r(e);var t=n(18),o=n.n(t),a=n(19),i=n.n(a),s=n(20),p=n.n(s),l=n(21),c=n.n(l),d=n(22),b=n.n(d),u=n(23),g=n.n(u),f=n(24),v={};v.styleTagTransform=g(),v.setAttributes=c(),v.insert=p().bind(null,"head"),v.domAPI=i(),v.insertStyleElement=b(),o()(f.A,v);let h=f.A&&f.A.locals?f.A.locals:void 0;n.d(e,{},{default:h})},18(r){var e=[];function n(r){for(var n=-1,t=0;t<e.length;t++)if(e[t].identifier===r){n=t;break}return n}function t(r,t){for(var o={},a=[],i=0;i<r.length;i++){var s=r[i],p=t.base?s[0]+t.base:s[0],l=o[p]||0,c="".concat(p," ").concat(l);o[p]=l+1;var d=n(c),b={css:s[1],media:s[2],sourceMap:s[3],supports:s[4],layer:s[5]};if(-1!==d)e[d].references++,e[d].updater(b);else{var u=function(r,e){var n=e.domAPI(e);return n.update(r),function(e){e?(e.css!==r.css||e.media!==r.media||e.sourceMap!==r.sourceMap||e.supports!==r.supports||e.layer!==r.layer)&&n.update(r=e):n.remove()}}(b,t);t.byIndex=i,e.splice(i,0,{identifier:c,updater:u,references:1})}a.push(c)}return a}r.exports=function(r,o){var a=t(r=r||[],o=o||{});return function(r){r=r||[];for(var i=0;i<a.length;i++){var s=n(a[i]);e[s].references--}for(var p=t(r,o),l=0;l<a.length;l++){var c=n(a[l]);0===e[c].references&&(e[c].updater(),e.splice(c,1))}a=p}}},20(r){var e={};r.exports=function(r,n){var t=function(r){if(void 0===e[r]){var n=document.querySelector(r);if(window.HTMLIFrameElement&&n instanceof window.HTMLIFrameElement)try{n=n.contentDocument.head}catch(r){n=null}e[r]=n}return e[r]}(r);if(!t)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");t.appendChild(n)}},22(r){r.exports=function(r){var e=document.createElement("style");return r.setAttributes(e,r.attributes),r.insert(e,r.options),e}},21(r,e,n){r.exports=function(r){var e=n.nc;e&&r.setAttribute("nonce",e)}},19(r){r.exports=function(r){if("u"<typeof document)return{update:function(){},remove:function(){}};var e=r.insertStyleElement(r);return{update:function(n){var t,o,a;t="",n.supports&&(t+="@supports (".concat(n.supports,") {")),n.media&&(t+="@media ".concat(n.media," {")),(o=void 0!==n.layer)&&(t+="@layer".concat(n.layer.length>0?" ".concat(n.layer):""," {")),t+=n.css,o&&(t+="}"),n.media&&(t+="}"),n.supports&&(t+="}"),(a=n.sourceMap)&&"u">typeof btoa&&(t+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(a))))," */")),r.styleTagTransform(t,e,r.options)},remove:function(){var r;null===(r=e).parentNode||r.parentNode.removeChild(r)}}}},23(r){r.exports=function(r,e){if(e.styleSheet)e.styleSheet.cssText=r;else{for(;e.firstChild;)e.removeChild(e.firstChild);e.appendChild(document.createTextNode(r))}}}}]);